#!/bin/sh
# Usage: boot.sh DIRECTORY VOLUME, as the first process of new namespaces.
# Makes DIRECTORY/root a bare Debian with VOLUME as /var/lib/awc, and becomes its systemd.
# The host's /usr and package database are mounted through overlays, so neither can be changed.
set -eu
cd "$1"
mkdir root
mount -t tmpfs -o mode=755 tmpfs root
mkdir -p root/etc root/run root/tmp root/dev root/proc root/sys root/home root/mnt root/var/log root/var/lib/awc
chmod 1777 root/tmp
for name in bin sbin lib lib64; do
    ln -s "usr/$name" "root/$name"
done
for borrowed in usr var/lib/dpkg; do
    mkdir -p "root/$borrowed" "upper/$borrowed" "work/$borrowed"
    mount -t overlay -o "lowerdir=/$borrowed,upperdir=upper/$borrowed,workdir=work/$borrowed" overlay "root/$borrowed"
done
mount --bind "$2" root/var/lib/awc
mount --bind shared root/mnt

# Remove the host's services and policies, and copy only the devices that are listed below.
cd root
rm -rf usr/lib/systemd/system usr/lib/systemd/system-generators usr/sbin/policy-rc.d var/lib/dpkg/statoverride
mkdir usr/lib/systemd/system
for target in sysinit basic multi-user; do
    echo '[Unit]' >"usr/lib/systemd/system/$target.target"
done
# Unless something is already mounted on /dev, systemd mounts the host's devices there.
mount -t tmpfs -o mode=755 tmpfs dev
for device in null zero full random urandom fuse; do
    cp -a "/dev/$device" dev/
done
cp /etc/os-release etc/
printf 'root:x:0:0::/:/bin/sh\nann:x:61001:61001::/home/ann:/bin/sh\n' >etc/passwd
printf 'root:x:0:\nann:x:61001:\n' >etc/group
install -d -o 61001 -g 61001 home/ann
mkdir -p etc/systemd/system/service.d
printf '[Service]\nStandardOutput=append:/mnt/log\n' >etc/systemd/system/service.d/log.conf

# The kernel's settings are shared with the host, so they are mounted read-only.
mount -t proc proc proc
mount --bind -o ro proc/sys proc/sys
mount -t sysfs -o ro sysfs sys
mount -t cgroup2 cgroup2 sys/fs/cgroup
pivot_root . .
umount --lazy .
cd /
exec setpriv --bounding-set=-sys_boot,-sys_module,-sys_time,-syslog,-audit_control \
    env -i container=awc-test /lib/systemd/systemd --unit=multi-user.target --log-target=null
