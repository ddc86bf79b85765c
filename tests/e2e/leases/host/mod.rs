mod local;
mod s3;
