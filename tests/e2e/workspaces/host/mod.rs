mod at;
mod deleting;
mod limits;
mod recovery;
mod run;
mod trust;
