//! Ablations. Training is deterministic, so a setting that is ignored gives the same weights as the run without it.

use raphson::{Method, Model, Problem};
use rayon::prelude::*;
use safetensors::SafeTensors;

use crate::support::{HELD_OUT_K, KINK, assert_error_contains, measure_kink_error, parse_kink, train_model};

/// One model file per ablation, with the settings that it was trained with.
struct Ablations(Vec<(&'static str, Vec<u8>)>);

impl Ablations {
    fn train(problem: &Problem, method: Method, step_count: usize, variants: &[&'static str]) -> Self {
        let train_variant = |&settings: &&'static str| {
            (settings, train_model(&problem.with_method(settings).unwrap(), method, step_count).to_bytes())
        };
        Self(variants.par_iter().map(train_variant).collect())
    }

    fn model_bytes(&self, settings: &str) -> &[u8] {
        let (_, bytes) = self.0.iter().find(|(variant, _)| *variant == settings).expect("the variant was trained");
        bytes
    }

    fn read_header(&self, settings: &str) -> serde_json::Value {
        let (_, metadata) = SafeTensors::read_metadata(self.model_bytes(settings)).unwrap();
        metadata.metadata().as_ref().unwrap()["raphson"].parse().unwrap()
    }

    fn read_shape(&self, settings: &str, tensor: &str) -> Vec<usize> {
        SafeTensors::deserialize(self.model_bytes(settings)).unwrap().tensor(tensor).unwrap().shape().to_vec()
    }

    fn read_data(&self, settings: &str, tensor: &str) -> Vec<u8> {
        SafeTensors::deserialize(self.model_bytes(settings)).unwrap().tensor(tensor).unwrap().data().to_vec()
    }

    /// The first dimension of the tensors `PREFIX.0`, `PREFIX.1` and so on.
    fn read_layer_widths(&self, settings: &str, prefix: &str) -> Vec<usize> {
        let tensors = SafeTensors::deserialize(self.model_bytes(settings)).unwrap();
        let layers = (0..).map_while(|index| tensors.tensor(&format!("{prefix}.{index}")).ok());
        layers.map(|layer| layer.shape()[0]).collect()
    }

    /// Compares only trained weights, since a header differs even where a setting is stored and never used.
    #[track_caller]
    fn assert_pairwise_distinct(&self, tensors: &[&str]) {
        for (index, (first, _)) in self.0.iter().enumerate() {
            for (second, _) in &self.0[..index] {
                let differs = |tensor: &&str| self.read_data(first, tensor) != self.read_data(second, tensor);
                assert!(tensors.iter().any(differs), "`{first}` and `{second}` give the same {tensors:?}");
            }
        }
    }
}

#[test]
fn each_ablation_of_newton_gives_a_distinct_and_accurate_model() {
    const WIDE: &str = "width = 80, depth = 1";
    // With `exact` stated, the default labels differ from those of `labels = solve`.
    let problem = Problem::parse(&format!("{KINK}\nexact u = tanh(k*x)")).unwrap();
    let variants = [
        "",
        "labels = none",
        "labels = solve",
        "physics_weight = 1",
        "activation = tanh",
        "activation = gaussian",
        "features = last_layer",
        WIDE,
        "width = 80, depth = 1, points = 60",
    ];
    let ablations = Ablations::train(&problem, Method::Newton, 100, &variants);
    for settings in variants {
        // The file alone must describe the network, so it is loaded without the settings.
        let model = Model::from_bytes(ablations.model_bytes(settings), &parse_kink("")).unwrap();
        let error = measure_kink_error(&model, HELD_OUT_K);
        assert!(error < 1e-5, "{settings}: {error:e}");
    }
    ablations.assert_pairwise_distinct(&["layer.0", "tasks.weights"]);

    assert_eq!(ablations.read_header("")["activation"], "sin");
    assert_eq!(ablations.read_header("activation = tanh")["activation"], "tanh");
    assert_eq!(ablations.read_header("activation = gaussian")["activation"], "gaussian");
    assert_eq!(ablations.read_header("")["features"], "all_layers");
    assert_eq!(ablations.read_header("features = last_layer")["features"], "last_layer");
    assert_eq!(ablations.read_layer_widths(WIDE, "layer"), [80]);

    let count_features = |settings| ablations.read_shape(settings, "tasks.weights").pop();
    assert_eq!(count_features(""), Some(ablations.read_layer_widths("", "layer").iter().sum()));
    assert_eq!(
        count_features("features = last_layer"),
        ablations.read_layer_widths("features = last_layer", "layer").pop()
    );
}

#[test]
fn each_training_setting_of_newton_gives_a_distinct_model() {
    let source = "domain t in [0, 1]; field y; param k = 1 in [0.5, 1.5]; y_t = -k*y^2; y = 1 at t = 0
        method { width = 3, depth = 2, time_blocks = 1, train_tasks = 4, validation_tasks = 2 }";
    let variants = ["", "time_blocks = 3", "train_tasks = 5", "learning_rate = 0.005"];
    let ablations = Ablations::train(&Problem::parse(source).unwrap(), Method::Newton, 25, &variants);
    ablations.assert_pairwise_distinct(&["layer.0"]);
    assert_eq!(ablations.read_data("time_blocks = 3", "blocks"), 3.0_f64.to_le_bytes());
    assert_eq!(ablations.read_shape("train_tasks = 5", "tasks.params"), [5, 1]);
}

#[test]
fn each_setting_of_a_hypernetwork_gives_a_distinct_model() {
    let variants = [
        "",
        "pinn_width = 12",
        "pinn_depth = 3",
        "pinn_points = 90",
        "hyper_widths = [16, 7]",
        "rank = 2",
        "batch = 3",
        "learning_rate = 0.003",
        "optimiser = adam",
        "precision = double",
        "activation = tanh",
    ];
    let ablations = Ablations::train(&parse_kink("validation_tasks = 2"), Method::Pihlora, 40, &variants);
    ablations.assert_pairwise_distinct(&["layer.0", "hyper.2"]);
    assert_eq!(ablations.read_layer_widths("pinn_width = 12", "layer"), [12, 12]);
    assert_eq!(ablations.read_layer_widths("pinn_depth = 3", "layer"), [16, 16, 16]);
    assert_eq!(ablations.read_layer_widths("hyper_widths = [16, 7]", "hyper")[..2], [16, 7]);
    assert_eq!(ablations.read_data("rank = 2", "adapter")[..8], 2.0_f64.to_le_bytes());
}

#[test]
fn fourier_labels_need_a_periodic_problem() {
    assert_error_contains(raphson::train(&parse_kink("labels = fourier")), "periodic");
}
