//! The keys of `method { ... }`.

use serde::{Deserialize, Serialize};

/// What a problem asks of the solver and of training. `None` leaves the choice to them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Settings {
    pub tol: Option<f64>,
    pub learning_rate: Option<f64>,
    /// The weight of the residual in a loss that also has labels.
    pub physics_weight: Option<f64>,
    pub width: Option<usize>,
    pub depth: Option<usize>,
    pub points: Option<usize>,
    pub time_blocks: Option<usize>,
    pub newton_steps: Option<usize>,
    pub steps: Option<usize>,
    pub train_tasks: Option<usize>,
    pub validation_tasks: Option<usize>,
    pub test_tasks: Option<usize>,
    pub pinn_width: Option<usize>,
    pub pinn_depth: Option<usize>,
    pub pinn_points: Option<usize>,
    pub rank: Option<usize>,
    pub sensors: Option<usize>,
    pub batch: Option<usize>,
    pub adapt_steps: Option<usize>,
    pub hyper_widths: Option<Vec<usize>>,
    pub optimiser: Option<Optimisation>,
    pub precision: Option<Precision>,
    /// Points along each axis.
    pub grid: Option<Vec<usize>>,
    pub activation: Option<Activation>,
    pub features: Option<Features>,
    pub first_guess: Option<FirstGuess>,
    pub labels: Option<Labels>,
    pub rows: Option<Linearisation>,
}

impl Settings {
    /// Whether any key is set that only the training of a network reads.
    pub fn has_network_setting(&self) -> bool {
        let counts = [
            self.width,
            self.depth,
            self.points,
            self.time_blocks,
            self.newton_steps,
            self.steps,
            self.pinn_width,
            self.pinn_depth,
            self.pinn_points,
            self.rank,
            self.sensors,
            self.batch,
            self.adapt_steps,
        ];
        counts.iter().any(Option::is_some)
            || self.learning_rate.or(self.physics_weight).is_some()
            || self.hyper_widths.is_some()
            || self.optimiser.is_some()
            || self.precision.is_some()
            || self.activation.is_some()
            || self.features.is_some()
            || self.first_guess.is_some()
            || self.rows.is_some()
            || self.labels == Some(Labels::None)
    }
}

/// Declares an enum whose variants are chosen by word.
macro_rules! words {
    ($(#[$about:meta])* $name:ident { $($(#[$meaning:meta])* $word:literal => $variant:ident),* $(,)? }) => {
        $(#[$about])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        pub enum $name {
            $($(#[$meaning])* #[serde(rename = $word)] $variant),*
        }

        impl $name {
            pub(crate) const WORDS: &[(&str, Self)] = &[$(($word, Self::$variant)),*];
        }
    };
}

words! {
    /// What a network's unit does with its sum.
    Activation { "sin" => Sin, "tanh" => Tanh, "gaussian" => Gaussian }
}

words! {
    /// The units that the output layer reads.
    Features { "all_layers" => AllLayers, "last_layer" => LastLayer }
}

words! {
    /// Where a model's Newton steps start.
    FirstGuess {
        /// The best of the nearest training tasks' solutions and the previous time slab.
        "nearest" => Nearest,
        /// The fields at the start of the time slab, constant in time.
        "start" => Start,
        "zero" => Zero,
        "one" => One,
        "random" => Random,
    }
}

words! {
    /// Where training's true values come from, if not from the first source that applies.
    Labels { "fourier" => Fourier, "solve" => Solve, "none" => None }
}

words! {
    /// How a nonlinear term becomes a row.
    Linearisation {
        /// By its exact Jacobian.
        "newton" => Newton,
        /// With every coefficient lagged at the last iterate.
        "picard" => Picard,
    }
}

words! {
    Optimisation { "soap" => Soap, "adam" => Adam }
}

words! {
    /// What a PINN or a hypernetwork's tasks are trained in.
    Precision { "single" => Single, "double" => Double }
}

impl Activation {
    pub fn at(self, sum: f64) -> f64 {
        match self {
            Self::Sin => sum.sin(),
            Self::Tanh => sum.tanh(),
            Self::Gaussian => (-sum * sum).exp(),
        }
    }
}

type CountAccessor = fn(&mut Settings) -> &mut Option<usize>;

/// The settings that are whole numbers, each with its minimum and maximum value.
pub(crate) const COUNTS: [(&str, usize, usize, CountAccessor); 16] = [
    ("width", 1, 4096, |s| &mut s.width),
    ("depth", 1, 16, |s| &mut s.depth),
    ("points", 16, 200_000, |s| &mut s.points),
    ("time_blocks", 1, 1000, |s| &mut s.time_blocks),
    ("newton_steps", 1, 1000, |s| &mut s.newton_steps),
    ("steps", 0, 10_000_000, |s| &mut s.steps),
    ("train_tasks", 1, 10_000, |s| &mut s.train_tasks),
    ("validation_tasks", 1, 10_000, |s| &mut s.validation_tasks),
    ("test_tasks", 1, 100_000, |s| &mut s.test_tasks),
    ("pinn_width", 1, 256, |s| &mut s.pinn_width),
    ("pinn_depth", 1, 8, |s| &mut s.pinn_depth),
    ("pinn_points", 16, 200_000, |s| &mut s.pinn_points),
    ("rank", 1, 64, |s| &mut s.rank),
    ("sensors", 1, 4096, |s| &mut s.sensors),
    ("batch", 1, 10_000, |s| &mut s.batch),
    ("adapt_steps", 1, 1_000_000, |s| &mut s.adapt_steps),
];

pub(crate) const OTHER_KEYS: [&str; 13] = [
    "tol",
    "judge",
    "grid",
    "learning_rate",
    "physics_weight",
    "activation",
    "features",
    "first_guess",
    "labels",
    "rows",
    "hyper_widths",
    "optimiser",
    "precision",
];

/// The maximum number of points in a `grid`.
pub(crate) const GRID_POINTS: f64 = 1e7;
