//! Cache pins: named sets of objects that are never evicted. Each pin is a file and not a row, so
//! that eviction knows the pins when SQLite cannot be opened, and unpinning needs no free space.
//!
//! A pin's file holds [`MAGIC`], the name's length (u32, little-endian), the name, a hash and a
//! size (u32) for each object, and the BLAKE3 hash of all that.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    path::PathBuf,
    sync::Arc,
};

use bytes::{Buf, BufMut};

use super::{
    Error, Object, Pin, TenantCache, Usage,
    disk_writer::DiskWriter,
    entry::FileState,
    files::{self, PARTIAL},
    index::Index,
    object::Hash,
    tenants::Tenant,
};

const MAGIC: &[u8] = b"awc pin 1\n";
/// The space that an object's name takes in a directory whose blocks are half full.
const DIRECTORY_ENTRY_BYTES: u64 = 160;

type PinSet = BTreeMap<Hash, u32>;

impl TenantCache {
    /// Pins `objects` as `name`, replacing any pin of that name, and returns whether the name is
    /// new. Fails with [`Error::NoRoom`] unless every pin on the host would fit. It fetches
    /// nothing; [`Self::warm`] does that.
    pub(crate) async fn pin(&self, name: &str, objects: &[Object]) -> Result<bool, Error> {
        let set = PinSet::from_iter(objects.iter().map(|object| (object.hash, object.size)));
        let (tenant, name) = (Arc::clone(&self.tenant), name.to_owned());
        let pin = move |writer: &mut DiskWriter| writer.pin(&tenant, &name, set);
        self.cache.with_writer(pin).await
    }

    /// Returns whether the pin existed. Objects that another pin holds stay pinned.
    pub(crate) async fn unpin(&self, name: &str) -> Result<bool, Error> {
        let (tenant, name) = (Arc::clone(&self.tenant), name.to_owned());
        let unpin = move |writer: &mut DiskWriter| writer.unpin(&tenant, &name);
        Ok(self.cache.with_writer(unpin).await?)
    }
}

impl DiskWriter<'_> {
    fn pin(&mut self, tenant: &Tenant, name: &str, set: PinSet) -> Result<bool, Error> {
        let encoded = encode(name, &set)?;
        let mut sets = self.read_sets(tenant)?;
        let is_new = sets.insert(name.into(), set).is_none();
        self.check_fit(tenant, &union(&sets), encoded.len() as u64)?;
        let path = self.pin_path(tenant, name);
        files::write(&path, &encoded, true, |_| Ok(()))?;
        self.apply(tenant, &sets);
        // The tenant's directory and `pins` may be new too.
        for dir in path.ancestors().skip(1).take(3) {
            File::open(dir)?.sync_all()?;
        }
        Ok(is_new)
    }

    fn unpin(&mut self, tenant: &Tenant, name: &str) -> io::Result<bool> {
        let existed = files::remove(&self.pin_path(tenant, name))?;
        if existed {
            self.load_pins(tenant)?;
            File::open(self.pin_dir(tenant))?.sync_all()?;
        }
        Ok(existed)
    }

    pub(super) fn load_pins(&mut self, tenant: &Tenant) -> io::Result<()> {
        let sets = self.read_sets(tenant)?;
        self.apply(tenant, &sets);
        Ok(())
    }

    /// Checks that all pins would fit within both limits if everything else were evicted.
    fn check_fit(&self, tenant: &Tenant, pinned: &PinSet, file_bytes: u64) -> Result<(), Error> {
        let space = self.cache.files.space()?;
        let mut wanted = space.overhead();
        for owner in self.cache.tenants.all() {
            let set = match owner.id == tenant.id {
                true => Some(pinned),
                false => self.pinned.get(&owner.id),
            };
            for (hash, size) in set.into_iter().flatten() {
                wanted += match owner.lock().index.get(hash) {
                    Some(entry) if entry.state == FileState::Present => entry.bytes.into(),
                    _ => space.footprint((*size).into()) + DIRECTORY_ENTRY_BYTES,
                };
            }
        }
        let file_bytes_of = |index: &Index| index.allocated_bytes() - index.directory_bytes;
        let movable = self.cache.tenants.sum(file_bytes_of);
        let allocated = self.allocated_bytes().saturating_sub(movable);
        let free = (space.free_bytes + movable).saturating_sub(space.footprint(file_bytes));
        // A tenant's first install also makes its directory, and perhaps the one above.
        match self.shortfall(allocated + 2 * space.footprint(1), free, wanted) {
            Some((_, limit)) => Err(Error::NoRoom(limit)),
            None => Ok(()),
        }
    }

    fn apply(&mut self, tenant: &Tenant, sets: &BTreeMap<String, PinSet>) {
        let pinned = union(sets);
        for (hash, entry) in tenant.entries() {
            if entry.pinned != pinned.contains_key(&hash) {
                let index = &mut tenant.lock().index;
                index.update(&hash, |entry| entry.pinned = !entry.pinned);
            }
        }
        let pins = sets.iter().map(|(name, set)| Pin {
            name: name.clone(),
            size: set.values().map(|size| Usage::one((*size).into())).sum(),
        });
        let pins = pins.collect();
        tenant.lock().pins = pins;
        self.pinned.insert(tenant.id.clone(), pinned);
    }

    fn read_sets(&self, tenant: &Tenant) -> io::Result<BTreeMap<String, PinSet>> {
        let mut sets = BTreeMap::new();
        for file in files::list(&self.pin_dir(tenant))? {
            let path = file?.path();
            if path.extension() == Some(PARTIAL.as_ref()) {
                files::remove(&path)?;
            } else if let Some((name, set)) = decode(&fs::read(&path)?) {
                sets.insert(name, set);
            } else {
                tracing::error!(
                    ?path,
                    "this cache pin's file is damaged or from a newer awcd, so it protects nothing; run `awc cache pin` again"
                );
            }
        }
        Ok(sets)
    }

    fn pin_dir(&self, tenant: &Tenant) -> PathBuf {
        self.cache.files.pins().join(tenant.id.as_str())
    }

    fn pin_path(&self, tenant: &Tenant, name: &str) -> PathBuf {
        self.pin_dir(tenant)
            .join(blake3::hash(name.as_bytes()).to_string())
    }
}

fn union(sets: &BTreeMap<String, PinSet>) -> PinSet {
    PinSet::from_iter(sets.values().flatten().map(|(hash, size)| (*hash, *size)))
}

fn encode(name: &str, set: &PinSet) -> io::Result<Vec<u8>> {
    let mut file = MAGIC.to_vec();
    file.put_u32_le(name.len().try_into().map_err(io::Error::other)?);
    file.put_slice(name.as_bytes());
    for (hash, size) in set {
        file.put_slice(hash);
        file.put_u32_le(*size);
    }
    let checksum = blake3::hash(&file);
    file.put_slice(checksum.as_bytes());
    Ok(file)
}

fn decode(file: &[u8]) -> Option<(String, PinSet)> {
    let (body, checksum) = file.split_last_chunk::<32>()?;
    let is_intact = blake3::hash(body) == *checksum;
    let mut rest = body.strip_prefix(MAGIC).filter(|_| is_intact)?;
    let length = rest.try_get_u32_le().ok()?;
    let name = str::from_utf8(rest.split_off(..length as usize)?).ok()?;
    let mut set = PinSet::new();
    while rest.has_remaining() {
        let mut hash = Hash::default();
        rest.try_copy_to_slice(&mut hash).ok()?;
        set.insert(hash, rest.try_get_u32_le().ok()?);
    }
    Some((name.into(), set))
}
