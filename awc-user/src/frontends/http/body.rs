//! Reads request bodies under the limits. An ordinary body is read whole before the call takes a slot,
//! so a client that never finishes holds none. A stream keeps its slot for as long as it keeps moving.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use axum::{
    BoxError,
    body::{Body, Bytes, HttpBody},
};
use http_body_util::BodyExt;
use hyper::body::{Frame, SizeHint};
use tokio::time::timeout;

use super::timeout::{ProgressTimer, too_slow};
use crate::{
    config,
    quota::{Class, limits},
    service::{Call, Error, Result},
};

pub(super) async fn read_whole(
    mut body: Body,
    settings: &config::Api,
    call: &Call,
) -> Result<Bytes> {
    if body.is_end_stream() {
        return Ok(Bytes::new());
    }
    let most = settings.request_bytes;
    let fits = |bytes| match bytes > most {
        true => Err(limits::REQUEST_BYTES.refuse(Class::Structural, most, bytes)),
        false => Ok(()),
    };
    // A body of unknown length may turn out as large as is allowed.
    let expected = body.size_hint().exact().unwrap_or(most);
    fits(expected)?;
    call.reserve_buffer(expected)?;
    let read = async {
        let mut whole = Vec::new();
        while let Some(frame) = body.frame().await {
            let frame =
                frame.map_err(|error| Error::invalid(format!("cannot read the body: {error}")))?;
            let data = frame.into_data().unwrap_or_default();
            fits((whole.len() + data.len()) as u64)?;
            whole.extend_from_slice(&data);
        }
        Ok(whole.into())
    };
    let limit = settings.read_timeout;
    timeout(limit, read).await.map_err(|_| too_slow(limit))?
}

/// An upload of any size. It fails with a refusal if the client sends nothing for too long.
pub(super) fn streamed(body: Body, limit: Duration) -> Body {
    let timer = ProgressTimer::new(limit);
    Body::new(Upload { body, timer })
}

struct Upload {
    body: Body,
    timer: ProgressTimer,
}

impl HttpBody for Upload {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let polled = Pin::new(&mut self.body).poll_frame(context);
        Poll::Ready(match ready!(self.timer.watch(context, polled)) {
            Ok(frame) => frame.map(|frame| frame.map_err(axum::Error::into_inner)),
            Err(limit) => Some(Err(too_slow(limit).into())),
        })
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// Keeps a call counted until its streamed response has been sent or dropped.
pub(super) fn holding(body: Body, call: Call) -> Body {
    if body.size_hint().exact().is_some() {
        return body;
    }
    Body::new(body.map_frame(move |frame| {
        let _call = &call;
        frame
    }))
}
