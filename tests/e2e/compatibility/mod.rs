//! What a released version offered and stored still works.
