//! Builds the router and the OpenAPI document together. [`Routes`] is the only way into either, and
//! it puts the gate in front of each route.

use std::sync::Arc;

use awc_protocol::error::Failure;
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

use super::{answer, gate};
use crate::service::{
    Admission,
    rules::{self, Records, Rules},
};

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

    /// Adds `routes!(handler)` under the service's rules that have the handler's name.
    pub(super) fn add(self, route: UtoipaMethodRouter<S>) -> Self {
        self.add_from(rules::ALL, route)
    }

    pub(super) fn add_from(mut self, all: &[&'static Rules], route: UtoipaMethodRouter<S>) -> Self {
        let (schemas, mut paths, methods) = route;
        let item = paths.paths.values_mut().next().expect("a route has a path");
        let operation = item.get.as_mut().or(item.post.as_mut());
        let operation = operation.or(item.put.as_mut());
        let operation = operation.expect("a route has a method");
        let is_own = |rules: &&&Rules| operation.operation_id.as_deref() == Some(rules.action);
        let rules = *all.iter().find(is_own).expect("a route has rules");
        describe(operation, rules);
        let gate = from_fn_with_state((self.admission.clone(), rules), gate::pass);
        let route = (schemas, paths, methods.route_layer(gate));
        self.router = self.router.routes(route);
        self
    }

    pub(super) fn finish(self) -> (Router<S>, OpenApi) {
        let (router, document) = self.router.split_for_parts();
        let gate = from_fn_with_state(self.admission, gate::pass_unrouted);
        let router = router
            .method_not_allowed_fallback(answer::no_method.layer(gate.clone()))
            .fallback(answer::no_route.layer(gate))
            // The gate has applied the configured limit.
            .layer(DefaultBodyLimit::disable());
        (router, document)
    }
}

/// Documents the parameters and the errors that every route has.
fn describe(operation: &mut Operation, rules: &Rules) {
    let parameter = |name: &str, place, description: &str| {
        let parameter = ParameterBuilder::new().name(name).parameter_in(place);
        let parameter = parameter.required(Required::False);
        let parameter = parameter.description(Some(description));
        parameter.schema(Some(String::schema())).build().into()
    };
    let parameters = operation.parameters.get_or_insert_default();
    let acting_for = "The tenant that the operator acts for.";
    parameters.push(parameter("tenant", ParameterIn::Query, acting_for));
    if rules.is_change() {
        let replays = "A retry with the same key returns the first result.";
        parameters.push(parameter("Idempotency-Key", ParameterIn::Header, replays));
    }
    if rules.is_change() && rules.records == Records::Operation && !rules.streams_input {
        let detaches = "With `respond-async`, the answer is 202 and the operation, at once.";
        parameters.push(parameter("Prefer", ParameterIn::Header, detaches));
    }
    let failure = Content::new(Some(Ref::from_schema_name(Failure::name())));
    let failure = ResponseBuilder::new()
        .description("A refusal or a failure.")
        .content("application/json", failure);
    (operation.responses.responses).insert("default".into(), failure.into());
    let extensions = ExtensionsBuilder::new()
        .add("x-lane", rules.lane.name())
        .add("x-operator-only", rules.operator_only);
    operation.extensions = Some(extensions.build());
}
