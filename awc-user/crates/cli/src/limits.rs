//! The text of `awc limits`: the limits for everyone, then those of each volume and tenant.

use awc_protocol::limits::{Limit, Limits};

use crate::layout::{Left, Right, paragraph, table};

pub(super) fn render(Limits { limits, caveats }: &Limits) -> Vec<String> {
    let mut limits: Vec<_> = limits.iter().collect();
    limits.sort_by_key(|limit| &limit.applies_to);
    let columns = [
        ("KEY", Left),
        ("VALUE", Right),
        ("NOW", Right),
        ("SOURCE", Left),
        ("AT THE LIMIT", Left),
    ];
    let groups = limits.chunk_by(|a, b| a.applies_to == b.applies_to);
    let sections = groups.map(|group| {
        let title = group[0].applies_to.iter();
        let title = title.flat_map(|name| paragraph("For ", name));
        Vec::from_iter(title.chain(table(columns, group.iter().copied().map(row))))
    });
    let title = caveats.first().map(|_| "Not guaranteed:".to_owned());
    let caveats = caveats.iter().flat_map(|text| paragraph("  - ", text));
    let caveats = title.map(|title| Vec::from_iter(std::iter::once(title).chain(caveats)));
    Vec::from_iter(sections.chain(caveats)).join(&String::new())
}

fn row(limit: &Limit) -> [String; 5] {
    let show = |number: Option<_>| number.map_or("-".into(), |number| limit.unit.show(&number));
    [
        limit.key.clone(),
        show(limit.value.clone()),
        show(limit.used.map(Into::into)),
        limit.source.clone(),
        match limit.enforced {
            true => limit.how.clone(),
            false => format!("NOT ENFORCED: {}", limit.how),
        },
    ]
}
