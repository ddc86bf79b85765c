//! The routes, parameters and JSON fields of the daemon's OpenAPI document, as lines of text.

use super::interface::Lines;
use serde_json::Value;

pub(super) fn add(document: &Value, lines: &mut Lines) {
    for (path, methods) in members(&document["paths"]) {
        for (method, operation) in members(methods) {
            let route = format!("{} {path}", method.to_uppercase());
            let mut add_schema =
                |place: String, schema| add_fields(document, &place, schema, lines);
            for parameter in elements(&operation["parameters"]) {
                let [place, name] = ["in", "name"].map(|key| parameter[key].as_str().unwrap());
                add_schema(
                    format!("route {route} {place} {name}"),
                    &parameter["schema"],
                );
            }
            for (_, body) in members(&operation["requestBody"]["content"]) {
                add_schema(format!("route {route} request "), &body["schema"]);
            }
            for (status, response) in members(&operation["responses"]) {
                // Every route has the same errors, so they are listed once.
                let place = match status.starts_with('2') {
                    true => format!("route {route} {status} "),
                    false => "error ".to_owned(),
                };
                for (_, body) in members(&response["content"]) {
                    add_schema(place.clone(), &body["schema"]);
                }
            }
            lines.insert(format!("route {route}"));
        }
    }
}

/// Adds the type and the fixed values of the field at `place`, and those of each field within it.
/// The names of the schemas are left out, because no client sees them.
fn add_fields(document: &Value, place: &str, schema: &Value, lines: &mut Lines) {
    let mut add_within = |place: &str, schema| add_fields(document, place, schema, lines);
    if let Some(reference) = schema["$ref"].as_str() {
        return add_within(place, document.pointer(&reference[1..]).unwrap());
    }
    for part in ["allOf", "anyOf", "oneOf"]
        .iter()
        .flat_map(|key| elements(&schema[key]))
    {
        add_within(place, part);
    }
    for (name, field) in members(&schema["properties"]) {
        add_within(&format!("{place}.{name}"), field);
    }
    for (key, step) in [("items", "[]"), ("additionalProperties", ".*")] {
        if schema[key].is_object() {
            add_within(&format!("{place}{step}"), &schema[key]);
        }
    }
    let types = elements(&schema["type"])
        .chain([&schema["type"]])
        .filter_map(Value::as_str);
    let mut facts = Vec::from_iter(
        types
            .filter(|&kind| kind != "null")
            .map(|kind| format!("{place}: {kind}")),
    );
    facts.extend(elements(&schema["enum"]).map(|value| format!("{place} = {value}")));
    // A field that may hold any JSON has no type.
    if members(schema).all(|(key, _)| key == "description") {
        facts.push(format!("{place}: any"));
    }
    lines.extend(facts);
}

fn members(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

fn elements(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().into_iter().flatten()
}
