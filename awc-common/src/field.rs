//! The facts about the running kernel that the probes need.
//!
//! Rust eBPF has no CO-RE, so the daemon looks each one up in BTF and hands over a table
//! indexed by [`Field`].

/// The byte offset of a member of a kernel struct, or the mask of a flag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    TaskFlags,
    TaskBioList,
    TaskCgroups,
    CgroupsDefault,
    TaskNamespaces,
    NamespacesPids,
    PidsNumber,
    /// The number of the daemon's own pid namespace.
    OwnPidsNumber,
    TaskInIowait,
    TaskInIowaitMask,

    BioDevice,
    BioOpFlags,
    BioSize,
    BioVectors,
    BioPrivate,
    VectorPage,
    BlockDeviceNumber,
    OpMetaMask,
    OpSyncMask,
    OpIdleMask,

    RequestQueue,
    RequestOpFlags,
    RequestBytesLeft,
    RequestBio,
    QueueDisk,
    DiskMajor,
    DiskMinor,

    PageHeadLink,
    FolioFlags,
    FolioHeadMask,
    FolioPages,
    FolioMapping,
    FolioIndex,
    PageSize,

    MappingHost,
    InodeSuperblock,
    InodeNumber,
    InodeGeneration,
    InodeAliases,
    InodeSize,
    InodeSectors,
    InodeExtraBytes,
    InodeBlockBits,
    InodeMode,
    InodeLinks,
    InodeWriters,
    InodeDirectIos,
    SuperblockDevice,
    SuperblockBlockBits,
    SuperblockInfo,
    DentryAlias,
    DentryParent,
    DentryName,
    DentryNameLength,
    DirectIoControl,
    ControlFile,
    FileInode,

    CgroupRoot,
    CgroupNode,
    CgroupParentState,
    StateCgroup,
    RootHierarchy,
    NodeId,
    NodeName,

    Ext4RequestInode,
    Ext4RequestBlocks,
    Ext4RequestFlags,
    Ext4VfsInode,
    Ext4ReservedClusters,
    Ext4ClusterBits,

    BtrfsVfsInode,
    BtrfsSubvolume,
    BtrfsDelayedBytes,
    BtrfsFlags,
    BtrfsFileTree,
    BtrfsTreeKind,
    BtrfsFileTreeMask,
    BtrfsOrderedBytes,

    XfsVfsInode,
    XfsBlocks,
    XfsDelayedBlocks,
    XfsFlags,
    XfsFlags2,
    XfsTransactionMount,
    XfsTransactionFreeDelta,
    XfsTransactionFreeInodesDelta,
    XfsMountSuperblock,
}

impl Field {
    /// The length of the table.
    pub const COUNT: usize = Self::XfsMountSuperblock as usize + 1;
}
