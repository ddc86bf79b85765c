#!/busybox sh
# shellcheck shell=dash
# The guest's first process. Its root is the host's, read-only, under an overlay in memory.
# Any failure here ends the guest without a verdict.
set -eu
/busybox mkdir -p /bin /host /memory /new
/busybox --install -s /bin
export PATH=/bin

for module in /modules/*; do
    insmod "$module"
done
mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 host /host
mount -t tmpfs tmpfs /memory
mkdir /memory/upper /memory/work
mount -t overlay -o lowerdir=/host,upperdir=/memory/upper,workdir=/memory/work overlay /new

mount -t proc proc /new/proc
mount -t sysfs sysfs /new/sys
mount -t devtmpfs devtmpfs /new/dev
mount -t tmpfs tmpfs /new/run
mkdir -p /new/dev/pts /new/dev/shm /new/lib/modules
mount -t devpts devpts /new/dev/pts
ln -s /proc/self/fd /new/dev/fd
mount -t cgroup2 cgroup2 /new/sys/fs/cgroup
echo '+io +memory' >/new/sys/fs/cgroup/cgroup.subtree_control

# The kernel loads other modules on demand, through the host's modprobe.
release=$(uname -r)
mkdir -p "/new/lib/modules/$release"
mount --bind "/host$(cat /module-dir)" "/new/lib/modules/$release"
mount -t tmpfs tmpfs /new/dev/shm
ip link set lo up

cp /busybox /tests /new/run/
exec switch_root /new /bin/sh /run/tests
