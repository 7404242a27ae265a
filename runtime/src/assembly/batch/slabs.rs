//! A model's time slabs, which divide the time axis evenly. They are indexed in the order of solving.

use raphson_dsl::{Domain, Point, Program};

use crate::mesh::Cell;

/// Converts between a slab's index and its position along the time axis, in either direction.
fn reverse_if_backwards(program: &Program, index: usize, slab_count: usize) -> usize {
    if program.backwards { slab_count - 1 - index } else { index }
}

/// The part of the domain's box that `slab` covers.
pub(crate) fn slab_bounding_box(domain: &Domain, slab: usize, slab_count: usize) -> Cell {
    let domain_box = Cell::bounding_box(domain);
    let Some(time) = domain.program.time else { return domain_box };
    let position = reverse_if_backwards(domain.program, slab, slab_count);
    let interval = [position, position + 1].map(|end| domain_box.interpolate(time, end as f64 / slab_count as f64));
    domain_box.with_interval(time, interval)
}

/// Maps a point in the reference coordinates of the domain's box to its slab and its reference coordinates there.
pub(crate) fn locate_in_slab(program: &Program, slab_count: usize, mut reference_point: Point) -> (usize, Point) {
    let Some(time) = program.time else { return (0, reference_point) };
    let time_in_slabs = 0.5 * (reference_point[time] + 1.0) * slab_count as f64;
    let position = (time_in_slabs as usize).min(slab_count - 1);
    reference_point[time] = 2.0 * (time_in_slabs - position as f64) - 1.0;
    (reverse_if_backwards(program, position, slab_count), reference_point)
}

/// The box of the slab that is solved just before the one with `slab_box`.
pub(super) fn previous_slab_box(program: &Program, time: usize, slab_box: &Cell) -> Cell {
    let duration = slab_box.width(time);
    let interval = if program.backwards {
        [slab_box.high[time], slab_box.high[time] + duration]
    } else {
        [slab_box.low[time] - duration, slab_box.low[time]]
    };
    slab_box.with_interval(time, interval)
}
