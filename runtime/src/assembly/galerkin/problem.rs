//! A weak form bound to one task: its kernels, and where its conditions hold.

use raphson_dsl::{Domain, FieldGroup, Point, PointWithNormal, Support, WeakForm, WeakTerms};

use crate::backend::Kernel;
use crate::mesh::ImplicitGeometry;

pub(super) struct CompiledTerms<'a> {
    pub terms: &'a WeakTerms,
    pub kernel: Kernel,
}

impl<'a> CompiledTerms<'a> {
    fn new(terms: &'a WeakTerms) -> Self {
        Self { terms, kernel: Kernel::interpreted(&terms.tape) }
    }
}

pub(super) struct CompiledGroup<'a> {
    pub fields: &'a FieldGroup,
    pub volume: CompiledTerms<'a>,
    pub surface: CompiledTerms<'a>,
    /// The conditions on boundaries and splits, each with the index of its constraint.
    pub conditions: Vec<(usize, CompiledTerms<'a>)>,
    /// The conditions at single points. They may only fix what the rest leaves free, such as a pressure's constant.
    pub point_conditions: Vec<(Point, CompiledTerms<'a>)>,
}

/// Where a component stands among the groups.
#[derive(Clone, Copy, Default)]
pub(crate) struct ComponentIndex {
    pub group: usize,
    pub row: usize,
    pub is_primary: bool,
}

pub(crate) struct WeakProblem<'a> {
    pub geometry: ImplicitGeometry<'a>,
    pub(super) groups: Vec<CompiledGroup<'a>>,
    pub components: Vec<ComponentIndex>,
    /// For each constraint that is pinned to one plane, its axis and position.
    planes: Vec<Option<(usize, f64)>>,
}

impl<'a> WeakProblem<'a> {
    /// `None` if a condition holds inside the domain, other than at a split or on one component at one point.
    pub fn new(domain: Domain<'a>, weak_form: &'a WeakForm) -> Option<Self> {
        let program = domain.program;
        let mut planes = Vec::new();
        for constraint in &program.constraints {
            let plane =
                if let [pin] = constraint.pins.as_slice() { Some((pin.axis, domain.position(pin))) } else { None };
            let is_on_box = |(axis, position)| domain.face_at(axis, position).is_some() && !program.axes[axis].periodic;
            if constraint.support == Support::Domain && !plane.is_none_or(is_on_box) {
                return None;
            }
            planes.push(plane);
        }
        let mut components = vec![ComponentIndex::default(); program.components.len()];
        let mut groups = Vec::new();
        for (group, fields) in weak_form.groups.iter().enumerate() {
            for (row, &component) in fields.components.iter().enumerate() {
                components[component] = ComponentIndex { group, row, is_primary: row < fields.primary_count };
            }
            groups.push(CompiledGroup::new(&domain, fields)?);
        }
        Some(Self {
            geometry: ImplicitGeometry { domain, level_sets: &weak_form.level_sets },
            groups,
            components,
            planes,
        })
    }

    pub fn domain(&self) -> &Domain<'a> {
        &self.geometry.domain
    }

    /// A value, and a derivative along each axis.
    pub fn channel_count(&self) -> usize {
        1 + self.domain().program.axes.len()
    }

    pub fn is_linear(&self) -> bool {
        self.domain().program.constraints.iter().all(raphson_dsl::Constraint::is_linear)
    }

    pub fn group_count(&self) -> usize {
        self.groups.len()
    }

    /// Whether a constraint holds at a node on some part of the boundary, or on a split.
    pub(super) fn holds_at(&self, index: usize, support: Support, node: PointWithNormal) -> bool {
        let constraint = &self.domain().program.constraints[index];
        let is_covered = match (constraint.support, support, self.planes[index]) {
            (Support::Split(_), Support::Split(_), Some((axis, position)))
            | (Support::Domain, Support::BoxFaces, Some((axis, position))) => {
                node.normal[axis] != 0.0 && node.point[axis] == position
            }
            (Support::Boundary, Support::BoxFaces | Support::Region(_), _) => true,
            (stated, _, _) => stated == support,
        };
        is_covered && self.domain().passes_filter(constraint, node)
    }
}

impl<'a> CompiledGroup<'a> {
    /// Whether some flux reads another component than its own, as in elasticity and in flow.
    pub fn has_coupled_fluxes(&self) -> bool {
        let fields = self.fields;
        fields
            .volume
            .jacobian
            .iter()
            .any(|entry| entry.term.channel > 0 && entry.component != fields.components[entry.term.row])
    }

    fn new(domain: &Domain, fields: &'a FieldGroup) -> Option<Self> {
        let mut conditions = Vec::new();
        let mut point_conditions = Vec::new();
        for (index, terms) in &fields.conditions {
            let constraint = &domain.program.constraints[*index];
            if constraint.pins.len() < 2 {
                conditions.push((*index, CompiledTerms::new(terms)));
                continue;
            }
            let mut point = Point::default();
            constraint.pins.iter().for_each(|pin| point[pin.axis] = domain.position(pin));
            if terms.jacobian.len() != terms.terms.len() || constraint.support != Support::Domain {
                return None;
            }
            point_conditions.push((point, CompiledTerms::new(terms)));
        }
        let volume = CompiledTerms::new(&fields.volume);
        Some(Self { fields, volume, surface: CompiledTerms::new(&fields.surface), conditions, point_conditions })
    }
}
