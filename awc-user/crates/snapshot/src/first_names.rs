//! Remembers the path under which an export first wrote each file that has several names.
//!
//! Paths share their directories, so memory grows with the number of names and not with their
//! depth.

use std::{
    collections::{HashMap, hash_map::Entry},
    hash::Hash,
    iter,
};

struct Part {
    parent: Option<usize>,
    name: Box<[u8]>,
}

pub(super) struct FirstNames<K> {
    parts: Vec<Part>,
    /// The parts of the path that was kept last.
    latest: Vec<usize>,
    files: HashMap<K, usize>,
}

impl<K: Eq + Hash> FirstNames<K> {
    pub(super) fn new() -> Self {
        Self {
            parts: Vec::new(),
            latest: Vec::new(),
            files: HashMap::new(),
        }
    }

    /// Returns the first path of `file`. If there is none yet, records `path` and returns `None`.
    pub(super) fn get_or_record(&mut self, file: K, path: &[u8]) -> Option<Vec<u8>> {
        let place = match self.files.entry(file) {
            Entry::Vacant(place) => place,
            Entry::Occupied(known) => {
                let up = iter::successors(Some(*known.get()), |&part| self.parts[part].parent);
                let mut names = Vec::from_iter(up.map(|part| &*self.parts[part].name));
                names.reverse();
                return Some(names.join(&b'/'));
            }
        };
        let mut parent = None;
        for (depth, name) in path.split(|&byte| byte == b'/').enumerate() {
            if (self.latest.get(depth)).is_none_or(|&part| *self.parts[part].name != *name) {
                self.latest.truncate(depth);
                self.latest.push(self.parts.len());
                let name = name.into();
                self.parts.push(Part { parent, name });
            }
            parent = Some(self.latest[depth]);
        }
        place.insert(parent?);
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_come_back_whole_and_each_directory_is_kept_once() {
        let mut names = FirstNames::new();
        let paths = ["a/b/one", "a/b/two", "a/c/one", "a/d", "b/c/one"];
        for (file, path) in paths.iter().enumerate() {
            assert_eq!(names.get_or_record(file, path.as_bytes()), None);
        }
        for (file, path) in paths.iter().enumerate() {
            let recorded = names.get_or_record(file, b"other").unwrap();
            assert_eq!(recorded, path.as_bytes());
        }
        assert_eq!(names.parts.len(), 10);
    }
}
