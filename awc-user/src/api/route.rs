//! How a route is declared. [`Routes`] is the only way into the router and the OpenAPI document, it
//! wants a lane, and it puts the gate in front, so no route can be served without admission.

use std::sync::Arc;

use awc_governor::Lane;
use axum::{Router, extract::DefaultBodyLimit, handler::Handler, middleware::from_fn_with_state};
use utoipa::{
    PartialSchema, ToSchema,
    openapi::{
        Components, Content, Info, OpenApi, OpenApiBuilder, Ref, Required, ResponseBuilder,
        extensions::ExtensionsBuilder,
        path::{Operation, ParameterBuilder, ParameterIn},
    },
};
use utoipa_axum::router::{OpenApiRouter, UtoipaMethodRouter};

use super::{Admission, error, gate, model::Failure};

/// What a tenant's request is taken to need, besides its body.
const BASE_MEMORY: u64 = 64 << 10;

/// The terms on which a route admits a request.
#[derive(Clone, Copy, Debug)]
pub(super) struct Terms {
    pub lane: Lane,
    /// For a handler with buffers of its own, raise it.
    pub memory: u64,
    pub operator_only: bool,
    /// The handler reads the body as it arrives, and bounds its size itself. An idempotency key
    /// then covers the path and the query, but not the body.
    pub streamed_upload: bool,
    pub leaves: Leaves,
}

/// What a request that succeeds leaves in its tenant's history.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Leaves {
    /// If it is a mutation, an event of kind `state` with its answer.
    Event,
    /// An id, progress and a result. The handler reports progress through its ticket.
    Operation,
    Nothing,
}

/// One route, as its gate knows it.
#[derive(Clone)]
pub(super) struct Route {
    pub terms: Terms,
    /// Its `operationId`.
    pub action: Arc<str>,
}

impl Terms {
    pub(super) const fn lane(lane: Lane) -> Self {
        Self {
            lane,
            memory: BASE_MEMORY,
            operator_only: false,
            streamed_upload: false,
            leaves: Leaves::Event,
        }
    }

    pub(super) const fn operation(mut self) -> Self {
        self.leaves = Leaves::Operation;
        self
    }
}

pub(super) struct Routes<S> {
    router: OpenApiRouter<S>,
    admission: Arc<Admission>,
}

impl<S: Clone + Send + Sync + 'static> Routes<S> {
    pub(super) fn new(admission: Arc<Admission>) -> Self {
        let mut schemas = vec![(Failure::name().into(), Failure::schema())];
        Failure::schemas(&mut schemas);
        let mut components = Components::new();
        components.schemas.extend(schemas);
        let document = OpenApiBuilder::new()
            .info(Info::new("awcd", env!("CARGO_PKG_VERSION")))
            .components(Some(components));
        let router = OpenApiRouter::with_openapi(document.build());
        Self { router, admission }
    }

    /// Adds `routes!(handler)`. Any method but GET is a mutation: it takes an idempotency key, runs
    /// to its end if the client leaves, and answers with one JSON document.
    pub(super) fn add(mut self, terms: Terms, route: UtoipaMethodRouter<S>) -> Self {
        let (schemas, mut paths, methods) = route;
        let mut action = Arc::default();
        for item in paths.paths.values_mut() {
            let reads = item.get.iter_mut().map(|operation| (operation, false));
            let mutations = [
                &mut item.post,
                &mut item.put,
                &mut item.patch,
                &mut item.delete,
            ];
            let mutations = mutations
                .into_iter()
                .flatten()
                .map(|operation| (operation, true));
            for (operation, mutates) in reads.chain(mutations) {
                describe(operation, terms, mutates);
                action = operation.operation_id.as_deref().unwrap_or_default().into();
            }
        }
        let route = Route { terms, action };
        let gate = from_fn_with_state((self.admission.clone(), route), gate::pass);
        self.router = self
            .router
            .routes((schemas, paths, methods.route_layer(gate)));
        self
    }

    pub(super) fn finish(self) -> (Router<S>, OpenApi) {
        let (router, document) = self.router.split_for_parts();
        let gate = from_fn_with_state(self.admission, gate::pass_unrouted);
        let router = router
            .method_not_allowed_fallback(error::no_method.layer(gate.clone()))
            .fallback(error::no_route.layer(gate))
            // The gate has applied the configured limit.
            .layer(DefaultBodyLimit::disable());
        (router, document)
    }
}

/// Adds what the gate gives every route.
fn describe(operation: &mut Operation, terms: Terms, mutates: bool) {
    let parameter = |name: &str, place, description: &str| {
        let parameter = ParameterBuilder::new().name(name).parameter_in(place);
        (parameter
            .required(Required::False)
            .description(Some(description)))
        .schema(Some(String::schema()))
        .build()
        .into()
    };
    let parameters = operation.parameters.get_or_insert_default();
    let acting_for = "The tenant that the operator acts for.";
    parameters.push(parameter("tenant", ParameterIn::Query, acting_for));
    if mutates {
        let replays = "A retry with the same key returns the first result.";
        parameters.push(parameter("Idempotency-Key", ParameterIn::Header, replays));
    }
    if mutates && terms.leaves == Leaves::Operation && !terms.streamed_upload {
        let detaches = "With `respond-async`, the answer is 202 and the operation, at once.";
        parameters.push(parameter("Prefer", ParameterIn::Header, detaches));
    }
    let failure = Content::new(Some(Ref::from_schema_name(Failure::name())));
    let failure = ResponseBuilder::new()
        .description("A refusal or a failure.")
        .content("application/json", failure);
    (operation.responses.responses).insert("default".into(), failure.into());
    let extensions = ExtensionsBuilder::new()
        .add("x-lane", terms.lane.name())
        .add("x-operator-only", terms.operator_only);
    operation.extensions = Some(extensions.build());
}
