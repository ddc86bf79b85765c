//! Offsets and constants of the running kernel, from its BTF.

use std::{collections::HashMap, fs, io, path::PathBuf};

use btfparse::{ErrorKind, Integer32Value, Offset, Readable, TypeInformation, TypeVariant};

const DIRECTORY: &str = "/sys/kernel/btf";

/// Takes some 70 MiB for the kernel itself, so drop it after use.
pub(super) struct Types {
    types: TypeInformation,
    /// Functions and variables share names with structs, so the parser's own index will not do.
    structs: HashMap<String, Vec<u32>>,
}

impl Types {
    pub(super) fn of_kernel() -> io::Result<Self> {
        Self::parse(read("vmlinux")?)
    }

    /// A module's BTF continues the kernel's type ids and strings. This joins only the strings,
    /// which is quick and is enough to find the direct members of the module's own structs.
    pub(super) fn of_module(name: &str) -> io::Result<Self> {
        let (kernel, module) = (read("vmlinux")?, read(name)?);
        let joined = Sections::of(&kernel).zip(Sections::of(&module));
        let (kernel, module) = joined.ok_or(io::ErrorKind::InvalidData)?;
        let length = |len| u32::try_from(len).map_err(io::Error::other);
        let types = length(module.types.len())?;
        let strings = length(kernel.strings.len() + module.strings.len())?;
        let header = [24, 0, types, types, strings].map(u32::to_ne_bytes);
        let (header, types) = (header.as_flattened(), module.types);
        Self::parse([module.magic, header, types, kernel.strings, module.strings].concat())
    }

    pub(super) fn is_module_loaded(name: &str) -> bool {
        path(name).exists()
    }

    fn parse(bytes: Vec<u8>) -> io::Result<Self> {
        let types = TypeInformation::new(&Buffer(bytes))
            .map_err(|error| io::Error::other(format!("{DIRECTORY}: {}", error.message())))?;
        let mut structs = HashMap::<_, Vec<_>>::new();
        for (&id, variant) in types.get() {
            if let TypeVariant::Struct(found) = variant
                && let Some(name) = found.name()
            {
                structs.entry(name.clone()).or_default().push(id);
            }
        }
        Ok(Self { types, structs })
    }

    pub(super) fn has_struct(&self, name: &str) -> bool {
        self.structs.contains_key(name)
    }

    /// The offset in bits of a member such as `bio.bi_iter.bi_size`.
    pub(super) fn bit_offset(&self, member: &str) -> Option<u32> {
        let (name, path) = member.split_once('.')?;
        let offset = self.structs.get(name)?.iter().find_map(|&id| {
            let Some(TypeVariant::Struct(found)) = self.types.get().get(&id) else {
                return None;
            };
            let mut members = found.member_list().iter();
            match members.find(|member| member.name().as_deref() == Some(path)) {
                Some(direct) => Some(direct.offset()),
                None => Some(self.types.offset_of(id, path).ok()?.1),
            }
        })?;
        Some(match offset {
            Offset::ByteOffset(bytes) => bytes * 8,
            Offset::BitOffsetAndSize(bits, _) => bits,
        })
    }

    pub(super) fn enumerator(&self, name: &str) -> Option<u32> {
        let mut all = self.types.get().values().flat_map(|variant| match variant {
            TypeVariant::Enum(found) => found.named_value_list().as_slice(),
            _ => &[],
        });
        match all.find(|named| named.name == name)?.value {
            Integer32Value::Unsigned(value) => Some(value),
            Integer32Value::Signed(value) => value.try_into().ok(),
        }
    }
}

fn path(name: &str) -> PathBuf {
    [DIRECTORY, name].iter().collect()
}

fn read(name: &str) -> io::Result<Vec<u8>> {
    fs::read(path(name))
        .map_err(|error| io::Error::new(error.kind(), format!("{DIRECTORY}/{name}: {error}")))
}

struct Sections<'a> {
    magic: &'a [u8],
    types: &'a [u8],
    strings: &'a [u8],
}

impl<'a> Sections<'a> {
    /// The header is a magic word, its own length, then an offset and a length for each section.
    fn of(btf: &'a [u8]) -> Option<Self> {
        let word = |index: usize| Some(u32::from_ne_bytes(*btf.as_chunks().0.get(index)?) as usize);
        let section = |index| btf.get(word(1)? + word(index)?..)?.get(..word(index + 1)?);
        Some(Self {
            magic: btf.get(..4)?,
            types: section(2)?,
            strings: section(4)?,
        })
    }
}

struct Buffer(Vec<u8>);

impl Readable for Buffer {
    fn read(&self, offset: u64, buffer: &mut [u8]) -> btfparse::Result<()> {
        // The parser asks for every name a byte at a time, which is most of the daemon's start.
        #[allow(clippy::cast_possible_truncation, reason = "it is below a length")]
        if let [byte] = buffer
            && offset < self.0.len() as u64
        {
            *byte = self.0.as_slice()[offset as usize];
            return Ok(());
        }
        let rest = usize::try_from(offset).ok().and_then(|at| self.0.get(at..));
        let bytes = rest.and_then(|rest| rest.get(..buffer.len()));
        buffer.copy_from_slice(
            bytes.ok_or_else(|| btfparse::Error::new(ErrorKind::EOF, "cut short"))?,
        );
        Ok(())
    }
}
