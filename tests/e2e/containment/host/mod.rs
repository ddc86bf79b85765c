mod freezes;
mod ladder;
mod limits;
mod runaways;
