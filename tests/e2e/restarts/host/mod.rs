mod holder;
mod systemd;
mod twenty;
