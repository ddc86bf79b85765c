//! Reads one table of the config. Asking for a key is what makes it known, so the list of
//! valid keys, the settings that are shown and the code that uses them cannot drift apart.

use std::{cell::RefCell, fmt, ops::RangeInclusive};

use serde_json::Value as Json;
use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

use super::values::{Size, Value};

#[derive(Debug, thiserror::Error)]
#[error("{}{key}: {problem}", line.map(|line| format!("line {line}: ")).unwrap_or_default())]
pub(crate) struct Invalid {
    pub key: String,
    pub line: Option<usize>,
    pub problem: String,
}

/// A key with the value in force.
#[derive(Clone, Debug)]
pub(crate) struct Setting {
    pub key: String,
    /// Null if it is unset and has no fixed default.
    pub value: Json,
    /// `None` for a default.
    pub line: Option<usize>,
}

impl Setting {
    pub(crate) fn invalid(settings: &[Self], key: &str, problem: impl fmt::Display) -> Invalid {
        let setting = settings.iter().find(|setting| setting.key == key);
        Invalid {
            key: key.into(),
            line: setting.and_then(|setting| setting.line),
            problem: problem.to_string(),
        }
    }
}

pub(crate) struct Document<'a> {
    text: &'a str,
    root: DeTable<'a>,
    settings: RefCell<Vec<Setting>>,
    /// The full names of the tables that were asked for.
    tables: RefCell<Vec<String>>,
}

impl<'a> Document<'a> {
    pub(crate) fn parse(text: &'a str) -> Result<Self, toml::de::Error> {
        Ok(Self {
            text,
            root: DeTable::parse(text)?.into_inner(),
            settings: RefCell::default(),
            tables: RefCell::default(),
        })
    }

    pub(crate) fn root(&self) -> Section<'_> {
        Section {
            document: self,
            prefix: String::new(),
            table: Some(&self.root),
            line: None,
        }
    }

    /// Every key that was asked for. Fails if the text has any other.
    pub(crate) fn finish(self) -> Result<Vec<Setting>, Invalid> {
        self.refuse_unknown("", &self.root)?;
        Ok(self.settings.into_inner())
    }

    fn line<T>(&self, at: &Spanned<T>) -> usize {
        self.text[..at.span().start].matches('\n').count() + 1
    }

    fn refuse_unknown(&self, prefix: &str, table: &DeTable<'_>) -> Result<(), Invalid> {
        let (settings, tables) = (self.settings.borrow(), self.tables.borrow());
        for (name, value) in table {
            let key = format!("{prefix}{}", name.get_ref().escape_debug());
            // In quotes, a name with a dot is one key, and not the one that it looks like.
            let is_plain = !name.get_ref().contains(['.', '[']);
            match value.get_ref() {
                _ if is_plain && settings.iter().any(|setting| setting.key == key) => {}
                DeValue::Table(inner) if is_plain && tables.contains(&key) => {
                    self.refuse_unknown(&format!("{key}."), inner)?;
                }
                DeValue::Array(items) if is_plain && tables.contains(&key) => {
                    let items = items.iter().filter_map(|item| item.get_ref().as_table());
                    for (index, inner) in items.enumerate() {
                        self.refuse_unknown(&format!("{key}[{index}]."), inner)?;
                    }
                }
                _ => {
                    let known = settings.iter().map(|setting| &setting.key).chain(&*tables);
                    return Err(Invalid {
                        problem: unknown(prefix, name.get_ref(), known),
                        key,
                        line: Some(self.line(name)),
                    });
                }
            }
        }
        Ok(())
    }
}

/// Suggests the nearest name, which may be the same one in another section.
fn unknown<'a>(prefix: &str, name: &str, known: impl Iterator<Item = &'a String>) -> String {
    let name = name.to_lowercase();
    let scored = known.map(|key| {
        let last = key.rsplit('.').next().unwrap_or(key);
        (
            strsim::damerau_levenshtein(&name, last),
            key.len() != prefix.len() + last.len(),
            key,
        )
    });
    match scored.min() {
        Some((distance, _, key)) if distance <= name.len().div_ceil(3) => {
            format!("unknown key; did you mean {key}?")
        }
        _ => "unknown key; remove it, or see the known ones with `awcd --check-config`".into(),
    }
}

pub(crate) struct Section<'a> {
    document: &'a Document<'a>,
    prefix: String,
    /// `None` if the text does not have this section.
    table: Option<&'a DeTable<'a>>,
    line: Option<usize>,
}

impl<'a> Section<'a> {
    pub(crate) fn optional<T: Value>(&self, name: &str) -> Result<Option<T>, Invalid> {
        self.read(name, None)
    }

    pub(crate) fn required<T: Value>(&self, name: &str) -> Result<T, Invalid> {
        self.optional(name)?
            .ok_or_else(|| self.invalid(name, "is missing; add it"))
    }

    pub(crate) fn or<T: Value>(&self, name: &str, default: T) -> Result<T, Invalid> {
        Ok(self.read(name, Some(&default))?.unwrap_or(default))
    }

    pub(crate) fn within<T: Value + PartialOrd + fmt::Debug>(
        &self,
        name: &str,
        default: T,
        range: RangeInclusive<T>,
    ) -> Result<T, Invalid> {
        let value = self.or(name, default)?;
        if !range.contains(&value) {
            let (least, most) = range.into_inner();
            let problem = format!("{value:?} is out of range; use {least:?} to {most:?}");
            return Err(self.invalid(name, problem));
        }
        Ok(value)
    }

    pub(crate) fn size(
        &self,
        name: &str,
        default: u64,
        range: RangeInclusive<u64>,
    ) -> Result<u64, Invalid> {
        let (least, most) = range.into_inner();
        Ok((self.within(name, Size(default), Size(least)..=Size(most)))?.0)
    }

    /// Whether the text sets it.
    pub(crate) fn has(&self, name: &str) -> bool {
        self.raw(name).is_some()
    }

    pub(crate) fn key(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    /// The table `[name]`.
    pub(crate) fn section(&self, name: &str) -> Result<Self, Invalid> {
        let key = self.know_table(name);
        let table = self.raw(name).map(|value| {
            (value.get_ref().as_table())
                .ok_or_else(|| self.invalid(name, format!("write it as [{key}]")))
        });
        Ok(Self {
            document: self.document,
            prefix: format!("{key}."),
            table: table.transpose()?,
            line: None,
        })
    }

    /// The tables `[[name]]`.
    pub(crate) fn list(&self, name: &str) -> Result<Vec<Self>, Invalid> {
        let key = self.know_table(name);
        let Some(value) = self.raw(name) else {
            return Ok(Vec::new());
        };
        let malformed = || self.invalid(name, format!("write each entry under [[{key}]]"));
        let items = value.get_ref().as_array().ok_or_else(malformed)?;
        let section = |(index, item): (usize, &'a Spanned<DeValue<'a>>)| {
            Ok(Self {
                document: self.document,
                prefix: format!("{key}[{index}]."),
                table: Some(item.get_ref().as_table().ok_or_else(malformed)?),
                line: Some(self.document.line(item)),
            })
        };
        items.iter().enumerate().map(section).collect()
    }

    pub(crate) fn invalid(&self, name: &str, problem: impl fmt::Display) -> Invalid {
        Invalid {
            key: self.key(name),
            line: self
                .raw(name)
                .map(|value| self.document.line(value))
                .or(self.line),
            problem: problem.to_string(),
        }
    }

    fn raw(&self, name: &str) -> Option<&'a Spanned<DeValue<'a>>> {
        self.table?.get(name)
    }

    fn know_table(&self, name: &str) -> String {
        let key = self.key(name);
        self.document.tables.borrow_mut().push(key.clone());
        key
    }

    fn read<T: Value>(&self, name: &str, default: Option<&T>) -> Result<Option<T>, Invalid> {
        let raw = self.raw(name);
        let value = raw.map(|raw| T::read(raw.get_ref())).transpose();
        let value = value.map_err(|problem| self.invalid(name, problem))?;
        self.document.settings.borrow_mut().push(Setting {
            key: self.key(name),
            value: value.as_ref().or(default).map_or(Json::Null, Value::show),
            line: raw.map(|raw| self.document.line(raw)),
        });
        Ok(value)
    }
}
