//! Looks up the running kernel's offsets and constants directly in the bytes of its BTF. A parser
//! that first builds every type takes ten times the file's size in memory, and most of start-up.

use std::{fs, io, path::PathBuf};

const DIRECTORY: &str = "/sys/kernel/btf";
const MAGIC: u16 = 0xeb9f;

const STRUCT: u32 = 4;
const UNION: u32 = 5;
const ENUM: u32 = 6;
/// The kinds for a typedef, `volatile`, `const`, `restrict` and a tag.
const ALIASES: [u32; 5] = [8, 9, 10, 11, 18];
/// How many aliases and unnamed members may lie between two names of a path.
const MAX_NESTING: u32 = 16;

type Word = [u8; 4];

#[derive(Default)]
pub(super) struct KernelTypes {
    words: Vec<Word>,
    strings: Vec<u8>,
    /// Where each type begins among the words. The first has id 1.
    starts: Vec<usize>,
    structs: Vec<usize>,
    enums: Vec<usize>,
}

struct Type<'a> {
    name: u32,
    kind: u32,
    /// Whether its members' offsets have a width in their top byte.
    has_bitfields: bool,
    /// What an alias stands for.
    target: u32,
    /// The type's members or values.
    tail: &'a [Word],
}

impl KernelTypes {
    pub(super) fn of_kernel() -> io::Result<Self> {
        Self::default().with_file("vmlinux")
    }

    /// A module's BTF continues the kernel's type ids and strings.
    pub(super) fn of_module(name: &str) -> io::Result<Self> {
        Self::of_kernel()?.with_file(name)
    }

    pub(super) fn is_module_loaded(name: &str) -> bool {
        path(name).exists()
    }

    pub(super) fn has_struct(&self, name: &str) -> bool {
        self.structs_named(name).next().is_some()
    }

    /// The offset in bits of a member such as `bio.bi_iter.bi_size`.
    pub(super) fn bit_offset(&self, member: &str) -> Option<u32> {
        let (name, path) = member.split_once('.')?;
        (self.structs_named(name)).find_map(|found| self.offset_in(&found, path, MAX_NESTING))
    }

    pub(super) fn enumerator(&self, name: &str) -> Option<u32> {
        let enums = self.enums.iter().filter_map(|&start| self.type_at(start));
        let mut values = enums.flat_map(|found| found.tail.as_chunks::<2>().0);
        let [_, value] =
            values.find(|[label, _]| self.is_name(u32::from_ne_bytes(*label), name))?;
        Some(u32::from_ne_bytes(*value))
    }

    fn with_file(self, name: &str) -> io::Result<Self> {
        let unknown = || io::Error::other("its format is unknown");
        let joined = fs::read(path(name)).and_then(|btf| self.with(&btf).ok_or_else(unknown));
        joined.map_err(|error| io::Error::new(error.kind(), format!("{DIRECTORY}/{name}: {error}")))
    }

    /// The header is a magic word, its own length, then an offset and a length for each section.
    fn with(mut self, btf: &[u8]) -> Option<Self> {
        let btf = Some(btf).filter(|btf| btf.starts_with(&MAGIC.to_ne_bytes()))?;
        let word = |index: usize| Some(u32::from_ne_bytes(*btf.as_chunks().0.get(index)?) as usize);
        let section = |index| btf.get(word(1)? + word(index)?..)?.get(..word(index + 1)?);
        let mut start = self.words.len();
        self.words.extend_from_slice(section(2)?.as_chunks().0);
        self.strings.extend_from_slice(section(4)?);
        while start < self.words.len() {
            let found = self.type_at(start)?;
            let next = start + 3 + found.tail.len();
            match found.kind {
                STRUCT => self.structs.push(start),
                ENUM => self.enums.push(start),
                _ => {}
            }
            self.starts.push(start);
            start = next;
        }
        Some(self)
    }

    fn type_at(&self, start: usize) -> Option<Type<'_>> {
        let [name, info, target, rest @ ..] = &self.words[start..] else {
            return None;
        };
        let info = u32::from_ne_bytes(*info);
        let (kind, count) = (info >> 24 & 0x7f, info as usize & 0xff_ffff);
        // The kinds are numbered in the kernel's Documentation/bpf/btf.rst.
        let length = match kind {
            2 | 7..=12 | 16 | 18 => 0,
            1 | 14 | 17 => 1,
            3 => 3,
            ENUM | 13 => 2 * count,
            STRUCT | UNION | 15 | 19 => 3 * count,
            _ => return None,
        };
        Some(Type {
            name: u32::from_ne_bytes(*name),
            kind,
            has_bitfields: info >> 31 == 1,
            target: u32::from_ne_bytes(*target),
            tail: rest.get(..length)?,
        })
    }

    /// Whether the string at this offset is `name`.
    fn is_name(&self, string: u32, name: &str) -> bool {
        let (start, end) = (string as usize, string as usize + name.len());
        end < self.strings.len()
            && self.strings[end] == 0
            && self.strings[start..end] == *name.as_bytes()
    }

    fn structs_named(&self, name: &str) -> impl Iterator<Item = Type<'_>> {
        let structs = self.structs.iter().filter_map(|&start| self.type_at(start));
        structs.filter(move |found| self.is_name(found.name, name))
    }

    fn offset_in(&self, outer: &Type<'_>, path: &str, nesting: u32) -> Option<u32> {
        let within = |id: u32, path: &str, nesting: u32| {
            let start = self.starts.get((id as usize).checked_sub(1)?)?;
            self.offset_in(&self.type_at(*start)?, path, nesting.checked_sub(1)?)
        };
        match outer.kind {
            STRUCT | UNION => {}
            kind if ALIASES.contains(&kind) => return within(outer.target, path, nesting),
            _ => return None,
        }
        let (first, rest) = path.split_once('.').unwrap_or((path, ""));
        outer.tail.as_chunks().0.iter().find_map(|member| {
            let [name, id, offset] = member.map(u32::from_ne_bytes);
            let inner = match self.is_name(name, first) {
                true if rest.is_empty() => 0,
                true => within(id, rest, MAX_NESTING)?,
                false if self.is_name(name, "") => within(id, path, nesting)?,
                false => return None,
            };
            let width = if outer.has_bitfields { 0xff << 24 } else { 0 };
            inner.checked_add(offset & !width)
        })
    }
}

fn path(name: &str) -> PathBuf {
    [DIRECTORY, name].iter().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// These members are part of the kernel's stable ABI, so their offsets never change.
    #[test]
    fn members_are_found_through_unions_aliases_and_bitfields() {
        let types = KernelTypes::of_kernel().unwrap();
        for (member, bits) in [
            ("bpf_insn.imm", Some(32)),
            ("bpf_insn.src_reg", Some(12)),
            ("perf_event_attr.sample_freq", Some(16 * 8)),
            ("perf_event_attr.inherit", Some(40 * 8 + 1)),
            ("itimerspec64.it_value.tv_nsec", Some(24 * 8)),
            ("page._refcount.counter", types.bit_offset("page._refcount")),
            ("bpf_insn.im", None),
            ("bpf_insn.imm.code", None),
            ("list_head.next.prev", None),
        ] {
            assert_eq!(types.bit_offset(member), bits, "{member}");
        }
        assert_eq!(types.enumerator("BPF_MAP_TYPE_RINGBUF"), Some(27));
        assert_eq!(types.enumerator("BPF_MAP_TYPE_RING"), None);
        assert!(types.has_struct("page") && !types.has_struct("vfs_read"));
    }

    #[test]
    fn a_module_refers_to_the_kernels_types_and_damage_is_survived() {
        let file = |types: &[u32], strings: &[u8]| {
            let [size, text] = [types.len() * 4, strings.len()].map(|n| n.try_into().unwrap());
            let words = [&[MAGIC.into(), 24, 0, size, size, text], types].concat();
            let words = words.into_iter().flat_map(u32::to_ne_bytes);
            Vec::from_iter(words.chain(strings.iter().copied()))
        };
        // struct a { b; } in the kernel, and struct c { struct a b; } in the module.
        let kernel = file(&[1, STRUCT << 24 | 1, 8, 3, 0, 32], b"\0a\0b\0");
        let module = file(&[5, STRUCT << 24 | 1, 16, 3, 1, 64], b"c\0");
        let offset = |module: &[u8]| {
            let types = KernelTypes::default().with(&kernel)?.with(module)?;
            types.bit_offset("c.b.b")
        };
        assert_eq!(offset(&module), Some(96));
        for at in 0..module.len() {
            assert_eq!(offset(&module[..at]), None);
            for byte in [0, 2, 0xff] {
                let mut damaged = module.clone();
                damaged[at] = byte;
                assert!(offset(&damaged).is_none_or(|bits| bits >= 32));
            }
        }
    }
}
