//! The name of the empty file that records a pending [clean-up](super::cleanup). The name holds all
//! the data, so that writing the file needs no free block.

use std::{fmt, str::FromStr};

use super::delete_policy::DeleteScope;
use crate::storage::store::{Name, StoreId, Token};
use awc_snapshot::SnapshotId;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct CleanupNote {
    pub scope: DeleteScope,
    /// The store that the upper was made in, if that had an identity.
    pub store: Option<StoreId>,
    pub token: Token,
    pub base: SnapshotId,
    pub name: Name,
}

impl fmt::Display for CleanupNote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.scope {
            DeleteScope::Workspace => ".ends",
            DeleteScope::UpperOnly => ".stays",
        })?;
        if let Some(store) = self.store {
            write!(f, "@{store}")?;
        }
        write!(f, "-{}-{}-{}", self.token, self.base, self.name)
    }
}

impl FromStr for CleanupNote {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let [first, token, base, name] = Vec::from_iter(text.splitn(4, '-'))[..] else {
            return Err(());
        };
        let (scope, store) = match first.split_once('@') {
            Some((scope, store)) => (scope, Some(store.parse().map_err(drop)?)),
            None => (first, None),
        };
        Ok(Self {
            scope: match scope {
                ".ends" => DeleteScope::Workspace,
                ".stays" => DeleteScope::UpperOnly,
                _ => return Err(()),
            },
            store,
            token: token.parse().map_err(drop)?,
            base: base.parse().map_err(drop)?,
            name: name.parse().map_err(drop)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_note_fits_a_file_name_and_parses_with_or_without_a_store() {
        let rest = format!("{}-{}-{}", "1".repeat(32), "2".repeat(64), "a-".repeat(64));
        for first in [".stays@0123456789abcdef", ".ends"] {
            let text = format!("{first}-{rest}");
            assert!(text.len() <= 255);
            assert_eq!(text.parse::<CleanupNote>().unwrap().to_string(), text);
        }
    }
}
