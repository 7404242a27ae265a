//! The training methods.

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// A training method. `docs/learning.md` says which to pick.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Method {
    /// A few dozen modes of the family's solutions, solved for on a few hundred rows.
    Reduced,
    /// Newton-PINet: learned features, with an output layer solved for each task.
    Newton,
    /// A plain physics-informed network for one task: Adam, then L-BFGS.
    Pinn,
    /// Such a network, with all its weights trained further on each new task.
    Finetune,
    /// The same, with only a low-rank change trained.
    Lora,
    /// A hypernetwork that predicts that change, trained on the physics.
    Pihlora,
    /// A hypernetwork that predicts a change in every weight, trained on the physics.
    Hyperpinn,
    /// A low-rank hypernetwork trained on reference solutions.
    Tsb,
    /// One trained on the weights that `Lora` finds for the training tasks.
    Iwr,
    /// One trained on those networks' values.
    Poi,
    /// A plain network that takes the task and the point as inputs, trained on reference solutions.
    Dnn,
    /// `Reduced` where it applies and reaches the tolerance, and otherwise `Newton`. No model has this method.
    // Last, since a checkpoint stores a variant's index, and serde counts a skipped one only when writing.
    #[default]
    #[serde(skip)]
    Auto,
}

impl Method {
    pub const ALL: [Self; 11] = {
        use Method::*;
        [Reduced, Newton, Pinn, Finetune, Lora, Pihlora, Hyperpinn, Tsb, Iwr, Poi, Dnn]
    };

    /// The methods that train a network.
    pub const NETWORKS: [Self; 10] = {
        use Method::*;
        [Newton, Pinn, Finetune, Lora, Pihlora, Hyperpinn, Tsb, Iwr, Poi, Dnn]
    };

    /// Whether a network maps each task to its change in the weights.
    pub(crate) fn has_hypernetwork(self) -> bool {
        !matches!(self, Self::Auto | Self::Reduced | Self::Newton | Self::Pinn | Self::Finetune | Self::Lora)
    }

    /// Whether it is a hypernetwork that needs neither labels nor adapted networks to train on.
    pub(crate) fn needs_only_residuals(self) -> bool {
        matches!(self, Self::Pihlora | Self::Hyperpinn)
    }

    pub(crate) fn learns_from_labels(self) -> bool {
        matches!(self, Self::Newton | Self::Tsb | Self::Dnn)
    }
}

impl std::fmt::Display for Method {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.pad(&format!("{self:?}").to_lowercase())
    }
}

impl std::str::FromStr for Method {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let names = Self::ALL.map(|method| method.to_string());
        match names.iter().position(|candidate| candidate.eq_ignore_ascii_case(name)) {
            Some(index) => Ok(Self::ALL[index]),
            None => Err(Error::Input(format!("the methods are {}", names.join(", ")))),
        }
    }
}
