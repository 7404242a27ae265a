//! The work budget of a solve. It counts floating-point operations, not time, so every machine stops at the same point.

#[derive(Clone, Copy, Debug)]
pub(super) struct BudgetOptions {
    /// The operations of a whole solve: under a minute on two cores.
    pub max_flops: f64,
    /// The fraction of `max_flops` for the first pass. The rest is reserved for a fallback pass with a loose target.
    pub first_pass_fraction: f64,
    /// Another discretization is tried only while less than this fraction is spent, so that it can finish.
    pub max_fraction_before_retry: f64,
    /// The operations charged for assembling and evaluating one patch, in addition to its linear algebra.
    pub flops_per_patch: f64,
    /// A solve does not start unless this many factorizations on its first mesh are within `max_flops`.
    pub min_factorization_count: f64,
}

impl Default for BudgetOptions {
    fn default() -> Self {
        Self {
            max_flops: 2.5e12,
            first_pass_fraction: 0.8,
            max_fraction_before_retry: 0.4,
            flops_per_patch: 1e7,
            min_factorization_count: 4.0,
        }
    }
}

/// The work done by all passes so far, and the limit of the current pass.
#[derive(Clone, Copy, Default)]
pub(super) struct WorkBudget {
    pub spent_flops: f64,
    /// The limit on `spent_flops`.
    pub max_flops: f64,
    pub newton_iteration_count: usize,
}

impl WorkBudget {
    pub fn record_solve(&mut self, flops: f64, newton_iteration_count: usize) {
        self.spent_flops += flops;
        self.newton_iteration_count += newton_iteration_count;
    }

    pub fn is_exhausted(&self) -> bool {
        self.spent_flops >= self.max_flops
    }

    pub fn spent_fraction(&self) -> f64 {
        self.spent_flops / self.max_flops
    }
}
