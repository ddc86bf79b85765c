//! The repository's errors as the API reports them.

use crate::{
    api::error::ApiError,
    quota::{Class, Limit, Refusal, limits},
    storage::{
        cache, fetch,
        repository::{self, Shortage},
        store::{LeaseError, StoreError},
    },
};

fn named(key: &str) -> &'static Limit {
    let limit = limits::ALL.iter().find(|limit| limit.key == key);
    limit.expect("every limit is in the list of all")
}

fn full(limit: fetch::Limit) -> Refusal {
    let refusal = named(limit.key).full(limit.value, limit.observed);
    match limit.key.contains("_free_") {
        true => refusal.of_reserve(),
        false => refusal,
    }
}

impl From<repository::Error> for ApiError {
    fn from(error: repository::Error) -> Self {
        use repository::Error;
        match error {
            Error::Reserve(shortage) => shortage.into(),
            Error::Full(limit) => full(limit).into(),
            Error::Displaced(limit) => full(limit).note(error.to_string()).into(),
            Error::Pressure { level, limit } => full(limit)
                .note(error.to_string())
                .detail("level", level.label())
                .into(),
            Error::StoreFull { limit, key } => full(limit).set_by(key).into(),
            Error::NoSuchPath(_) | Error::NoSuchPin(_) => Self::not_found(error),
            Error::Cancelled => Self::unavailable(error),
            Error::Cache(error) => of_cache(error),
            Error::Snapshot(error) => of_snapshot(error),
        }
    }
}

impl From<awc_snapshot::Error> for ApiError {
    fn from(error: awc_snapshot::Error) -> Self {
        repository::Error::from(error).into()
    }
}

impl From<Shortage> for ApiError {
    fn from(
        Shortage {
            free_bytes,
            reserve_bytes,
            level,
        }: Shortage,
    ) -> Self {
        let note = format!("the volume is at {level}, and new data needs level 2 or lower as well");
        (limits::CHECKPOINT_RESERVE.full(reserve_bytes, free_bytes))
            .of_reserve()
            .note(note)
            .detail("free_bytes", free_bytes)
            .detail("reserve_bytes", reserve_bytes)
            .detail("level", level.label())
            .into()
    }
}

fn of_cache(error: cache::Error) -> ApiError {
    use cache::Error;
    match error {
        Error::Refused(refusal) => full(refusal.limit()).into(),
        Error::NoRoom(limit) => full(limit).into(),
        Error::Corrupt { .. } => ApiError::data_loss(error),
        Error::Reconciling
        | Error::Pressure { .. }
        | Error::Transient { .. }
        | Error::Deadline { .. } => ApiError::unavailable(error),
        _ => ApiError::internal(error),
    }
}

fn of_snapshot(error: awc_snapshot::Error) -> ApiError {
    use awc_snapshot::Error;
    match error {
        Error::Limit(over) => {
            let refusal =
                named(over.limit.key()).refuse(Class::Structural, over.value, over.observed);
            refusal.note(format!("at {}", over.place)).into()
        }
        Error::Input { ref cause, .. } => match cause
            .get_ref()
            .and_then(|cause| cause.downcast_ref::<Refusal>())
        {
            Some(too_slow) => too_slow.clone().into(),
            None => ApiError::invalid(error),
        },
        Error::Truncated { .. } | Error::Malformed { .. } | Error::Entry { .. } => {
            ApiError::invalid(error)
        }
        other => StoreError::try_from(other).map_or_else(ApiError::internal, of_store),
    }
}

fn of_store(error: StoreError) -> ApiError {
    match error {
        StoreError::NoSuchSnapshot(_) => ApiError::not_found(error),
        StoreError::NameTaken(_) | StoreError::Abandoned => ApiError::conflict(error),
        StoreError::Lease(LeaseError::Unknown(_)) => ApiError::not_found(error),
        StoreError::Lease(LeaseError::Unconditional) => ApiError::unavailable(error),
        StoreError::Lease(_) => ApiError::conflict(error),
        _ if error.is_data_loss() => ApiError::data_loss(error),
        StoreError::Format(_) => ApiError::internal(error),
        _ => ApiError::unavailable(error),
    }
}
