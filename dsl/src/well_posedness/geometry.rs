//! Checks that the domain is not empty, that each condition holds somewhere, and that jumps lie on splits.

use crate::check::ONE_SIDED_OFFSET;
use crate::diagnostic::Fallible;
use crate::{
    Constraint, Crossing, Diagnostic, Domain, Pin, Point, Support, Var, find_intervals, format_number, quasi_random,
    with_coordinate,
};

/// The number of sample points tried before a set is reported as empty.
const MAX_SAMPLE_ATTEMPTS: usize = 20_000;
const CROSSING_LINES: usize = 24;
const CROSSING_SAMPLES: usize = 128;

pub(super) fn check_shape(domain: &Domain) -> Fallible<()> {
    for split in &domain.program.splits {
        check_pin(domain, split)?;
        if domain.face_at(split.axis, domain.position(split)).is_some() {
            return Err(
                Diagnostic::new(split.span, "this split lies on a face of the box").hint("put it inside, or remove it")
            );
        }
    }
    match domain.program.regions.last() {
        Some(region) if domain.samples(domain.program.equations(), 10 * MAX_SAMPLE_ATTEMPTS).next().is_none() => {
            Err(Diagnostic::new(region.span, "the regions leave nothing of the box")
                .hint("the domain is where all regions hold at once; join alternatives with `or` in one region"))
        }
        _ => Ok(()),
    }
}

fn check_pin(domain: &Domain, pin: &Pin) -> Fallible<()> {
    let (position, low, high) = (domain.position(pin), domain.low[pin.axis], domain.high[pin.axis]);
    if (low..=high).contains(&position) {
        return Ok(());
    }
    let name = &domain.program.axes[pin.axis].name;
    Err(Diagnostic::new(pin.span, format!("{name} = {position} is outside the domain, so this holds on no point"))
        .hint(format!("`{name}` runs from {low} to {high}")))
}

pub(super) fn check_support(domain: &Domain, constraint: &Constraint) -> Fallible<()> {
    constraint.pins.iter().try_for_each(|pin| check_pin(domain, pin))?;
    let span = constraint.residuals[0];
    let uses_normal = constraint.tape.inputs.iter().any(|var| matches!(var, Var::Normal(_)));
    if uses_normal && constraint.support == Support::Domain && domain.pinned_normal(constraint) == Point::default() {
        return Err(Diagnostic::new(span, "there is no outward normal inside the domain")
            .hint("write the derivative with a subscript"));
    }
    if constraint.is_equations() || domain.samples(constraint, MAX_SAMPLE_ATTEMPTS).next().is_some() {
        return Ok(());
    }
    Err(Diagnostic::new(span, "this condition holds on no point").hint(match constraint.support {
        _ if constraint.filter.is_some() => "its `where` is false on all of its place",
        Support::Region(_) => "that region cuts nothing off the box",
        Support::Boundary | Support::BoxFaces => {
            "periodic faces, and those that a region cuts away, are not part of the boundary"
        }
        _ => "a region cuts its place away",
    }))
}

/// `switch_positions` are the positions along the crossing's axis at which any coefficient switches.
pub(super) fn check_crossing(domain: &Domain, crossing: &Crossing, switch_positions: &[f64]) -> Fallible<()> {
    let axis = crossing.axis;
    let breakpoints = [vec![domain.low[axis]], domain.splits(axis), vec![domain.high[axis]]].concat();
    let margin = 0.5 * ONE_SIDED_OFFSET * domain.extent(axis);
    let has_other_axes =
        crossing.switch.inputs.iter().any(|var| matches!(var, Var::Coordinate(other) if *other != axis));
    let lines = if has_other_axes || !domain.program.regions.is_empty() { CROSSING_LINES } else { 1 };
    for (base, cell) in
        (0..lines).flat_map(|line| breakpoints.windows(2).map(move |cell| (domain.point_at(quasi_random(line)), cell)))
    {
        for [from, to] in domain
            .line(base, axis, [cell[0], cell[1]], CROSSING_SAMPLES)
            .into_iter()
            .map(|[a, b]| [a + margin, b - margin])
        {
            let switch = |position| domain.value(&crossing.switch, with_coordinate(base, axis, position).into());
            let first = switch(from);
            let constant_intervals = find_intervals(from, to, CROSSING_SAMPLES * CROSSING_LINES / lines, |position| {
                switch(position) == first
            });
            let sampled = constant_intervals.first().map(|interval| interval[1]).filter(|&end| end < to);
            let near_switches = switch_positions
                .iter()
                .flat_map(|position| [position - margin, position + margin])
                .filter(|&at| from + margin < at && at < to - margin);
            let Some(jump) = sampled.or_else(|| near_switches.into_iter().find(|&at| switch(at) != first)) else {
                continue;
            };
            let position = format_number(if jump.abs() < 4.0 * margin { 0.0 } else { jump });
            let location = format!("{} = {position}", domain.program.axes[axis].name);
            return Err(jump_crossing_error(crossing, &format!("at {location}"), &location));
        }
    }
    Ok(())
}

pub(super) fn jump_crossing_error(crossing: &Crossing, location: &str, split: &str) -> Diagnostic {
    Diagnostic::new(
        crossing.span,
        format!("this derivative is taken across a jump {location}, where there is no split"),
    )
    .hint(format!(
        "add `split {split}` with `jump(...) = 0` conditions. If the jump is curved or slanted, smooth it with `tanh`"
    ))
}
