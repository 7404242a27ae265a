//! Equations with no declarations: their coordinates, fields and params are read off their names.

use rustc_hash::FxHashSet;

use super::builtins::is_builtin;
use crate::syntax::{AxisSyntax, Expr, ExprKind, Location, Name, ParamSyntax, Source};

const COORDINATES: [char; 4] = ['x', 'y', 'z', 't'];

/// Adds the declarations that an operator leaves out, and says whether `source` is one.
pub(super) fn declare_implicitly(source: &mut Source) -> bool {
    let declared =
        [source.axes.len(), source.fields.len(), source.params.len(), source.inputs.len(), source.unknowns.len()];
    let geometry_count = source.regions.len() + source.splits.len() + source.periodic.len() + source.observations.len();
    let has_conditions = source.relations.iter().any(|relation| !matches!(relation.location, Location::Interior));
    if declared != [0; 5] || geometry_count > 0 || has_conditions {
        return false;
    }
    let mut uses: Vec<(&Name, &[Name])> = Vec::new();
    for definition in &source.definitions {
        definition.body.each_name(&mut |name| uses.push((name, definition.formals.as_deref().unwrap_or_default())));
    }
    for side in source.relations.iter().flat_map(|relation| [Some(&relation.left), relation.right.as_ref()]).flatten() {
        side.each_name(&mut |name| uses.push((name, &[])));
    }
    uses.sort_by_key(|(name, _)| name.span.start);

    let mut seen: FxHashSet<&str> = source.definitions.iter().map(|definition| definition.name.text.as_str()).collect();
    seen.extend(["pi", "π", "normal", "x", "y", "z", "t"]);
    let subscripted: FxHashSet<_> =
        uses.iter().map(|(name, _)| split_subscripts(&name.text)).filter(|s| !s.1.is_empty()).map(|s| s.0).collect();
    let mut letters = FxHashSet::default();
    for &(name, formals) in &uses {
        let (stem, subscripts) = split_subscripts(&name.text);
        letters.extend(if name.text.len() == 1 { &name.text } else { subscripts }.chars());
        if is_builtin(&name.text) || formals.iter().any(|formal| formal.text == stem) || !seen.insert(stem) {
            continue;
        }
        let name = Name { text: stem.to_owned(), span: name.span };
        if subscripted.contains(stem) {
            source.fields.push((name, false));
        } else {
            source.params.push(ParamSyntax { name, default: None, range: None });
        }
    }
    let span = Default::default();
    source.axes.extend(COORDINATES.iter().filter(|letter| letters.contains(letter)).map(|letter| AxisSyntax {
        name: Name { text: letter.to_string(), span },
        bounds: [0.0, 1.0].map(|end| Expr { kind: ExprKind::Number(end), span }),
    }));
    true
}

/// A name without its subscripts of coordinates, and those subscripts.
fn split_subscripts(name: &str) -> (&str, &str) {
    let mut stem = name;
    while let Some((base, letters)) = stem.rsplit_once('_')
        && !letters.is_empty()
        && letters.chars().all(|letter| COORDINATES.contains(&letter))
    {
        stem = base;
    }
    name.split_at(stem.len())
}
