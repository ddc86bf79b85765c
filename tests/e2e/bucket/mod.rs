//! How the daemon treats S3 servers that are slow, full, or lack a feature.
