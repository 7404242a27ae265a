//! A problem's identity, which model files store.
//!
//! It is a hash of the syntax, not of anything derived, so that a better compiler still knows an old model's problem.
//! The text that is hashed is therefore part of the model format: it must never change for an existing statement.

use sha2::{Digest, Sha256};

use crate::syntax::{Expr, ExprKind, Location, Name, Relation, Source};

pub(crate) fn fingerprint(source: &Source) -> String {
    let mut statements = Vec::new();
    // The order of these decides what a model's numbers mean.
    let axes = source.axes.iter().map(|axis| format!("{} {}", axis.name.text, list(&axis.bounds)));
    statements.push(format!("domain {}", axes.collect::<Vec<_>>().join(",")));
    let fields = source.fields.iter().map(|(name, complex)| format!("{} {complex}", name.text));
    statements.push(format!("field {}", fields.collect::<Vec<_>>().join(",")));

    for (keyword, bindings) in [("region", &source.regions), ("split", &source.splits)] {
        statements.extend(bindings.iter().map(|b| format!("{keyword} {} {}", b.name.text, text(&b.value))));
    }
    statements.extend(source.params.iter().map(|param| format!("param {}", param.name.text)));
    statements.extend(source.unknowns.iter().map(|unknown| format!("unknown {}", unknown.name.text)));
    statements.extend(source.inputs.iter().map(|input| format!("input {} {}", input.name.text, names(&input.formals))));
    statements.extend(source.periodic.iter().map(|axis| format!("periodic {}", axis.text)));
    for definition in &source.definitions {
        let formals = definition.formals.as_deref().map(names).unwrap_or_default();
        statements.push(format!("let {} {formals} {}", definition.name.text, text(&definition.body)));
    }
    statements.extend(source.relations.iter().map(relation_text));
    if source.relations.iter().any(|relation| relation.right.is_none()) {
        statements.extend(source.exact.iter().map(|pair| format!("exact {}", list(pair))));
    }
    statements.sort();
    hex::encode(Sha256::digest(statements.join("\n")))
}

/// Puts the statements whose order the fingerprint ignores, but for params and inputs, into one order.
pub(crate) fn sort_statements(source: &mut Source) {
    source.relations.sort_by_cached_key(relation_text);
    source.definitions.sort_by_cached_key(|definition| definition.name.text.clone());
    for bindings in [&mut source.regions, &mut source.splits, &mut source.unknowns] {
        bindings.sort_by_cached_key(|binding| (binding.name.text.clone(), text(&binding.value)));
    }
}

fn relation_text(relation: &Relation) -> String {
    let location = match &relation.location {
        Location::Interior => String::new(),
        Location::At(pins) => pins.iter().map(|pin| format!("at {} {}", pin.name.text, text(&pin.value))).collect(),
        Location::On(name) => format!("on {}", name.text),
    };
    let (right, filter) = (relation.right.as_ref().map_or("exact".into(), text), relation.filter.as_ref().map(text));
    format!("{} = {right} {location} {}", text(&relation.left), filter.unwrap_or_default())
}

fn names(names: &[Name]) -> String {
    names.iter().map(|name| name.text.as_str()).collect::<Vec<_>>().join(",")
}

fn list(elements: &[Expr]) -> String {
    elements.iter().map(text).collect::<Vec<_>>().join(",")
}

fn text(expr: &Expr) -> String {
    match &expr.kind {
        ExprKind::Number(value) => format!("#{:x}", value.to_bits()),
        ExprKind::Name(name) => name.text.clone(),
        ExprKind::Call(name, arguments) => format!("{}({})", name.text, list(arguments)),
        ExprKind::Vector(elements) => format!("[{}]", list(elements)),
        ExprKind::Negate(inner) => format!("(-{})", text(inner)),
        ExprKind::Chain(first, rest) => {
            let rest: String = rest.iter().map(|(op, operand)| format!(" {} {}", op.symbol(), text(operand))).collect();
            format!("({}{rest})", text(first))
        }
    }
}
