//! Tiled evaluation of networks at a model's collocation points.
//!
//! A tile propagates only the derivatives that its constraints read, which are few for a boundary condition. On the CPU
//! a tile is also small enough to stay in cache between layers, and threads process the tiles of one task in parallel.

use candle_core::{DType, Result, Tensor};
use raphson_dsl::pointwise::Value;
use raphson_dsl::{Activation, MultiIndex, jets};
use rayon::prelude::*;

use crate::assembly::{BatchAssembler, ConstraintGroup, required_derivatives};
use crate::backend::{MapCache, max_tile_size};
use crate::nn::{EncodedPoints, Encoding, Matrices, MlpBatch, MlpPass};

/// The maximum of derivatives × points in a tile on the CPU.
const MAX_CPU_TILE_SIZE: usize = 2560;
/// The point count of a full tile is a multiple of this SIMD width.
const TILE_ALIGNMENT: usize = 8;

/// Consecutive collocation points that need the same derivatives.
struct Tile {
    /// The index of the first point among all collocation points.
    offset: usize,
    points: EncodedPoints,
    maps: MapCache,
}

pub(super) struct TiledPoints {
    tiles: Vec<Tile>,
    /// The derivatives that the assembler expects at every point.
    jet: Vec<MultiIndex>,
    activation: Activation,
}

impl TiledPoints {
    pub fn new(assembler: &BatchAssembler, encoding: &Encoding, activation: Activation, dtype: DType) -> Result<Self> {
        let reference_points = assembler.collocation.reference_points();
        let constraints = &assembler.problem.program().constraints;
        let get_jet = |group: &ConstraintGroup| jets::closure(&required_derivatives(&constraints[group.constraint]));
        let max_size = max_tile_size(&assembler.device, MAX_CPU_TILE_SIZE);
        let mut tiles = Vec::new();
        for groups in assembler.collocation.groups.chunk_by(|left, right| get_jet(left) == get_jet(right)) {
            let jet = get_jet(&groups[0]);
            let start = groups[0].view_offsets[0];
            let point_count: usize = groups.iter().map(|group| group.point_count * group.view_offsets.len()).sum();
            let tile_count = (point_count * jet.len()).div_ceil(max_size).max(1);
            let tile_length = point_count.div_ceil(tile_count).next_multiple_of(TILE_ALIGNMENT);
            for (index, points) in reference_points[start..][..point_count].chunks(tile_length).enumerate() {
                let points = encoding.encode(points, &jet, dtype, &assembler.device)?;
                tiles.push(Tile { offset: start + index * tile_length, points, maps: MapCache::default() });
            }
        }
        Ok(Self { tiles, jet: assembler.jet.clone(), activation })
    }

    /// Each tile's points.
    pub fn collect_point_sets(&self) -> Vec<&EncodedPoints> {
        self.tiles.iter().map(|tile| &tile.points).collect()
    }

    /// Returns each task's loss and its gradient with respect to that task's layers.
    ///
    /// `compute_loss` maps the networks' jets at all points to the losses and the adjoint of the jets.
    pub fn compute_gradients(
        &self,
        task_layers: &[&Matrices],
        compute_loss: impl FnOnce(&Tensor) -> Result<(Tensor, Tensor)>,
    ) -> Result<(Tensor, Vec<Matrices>)> {
        let networks = MlpBatch::upload(task_layers, &self.tiles[0].points)?;
        let run_forward = self.tiles.par_iter().with_max_len(1).map(|tile| {
            let pass = networks.forward(self.activation, &tile.points)?;
            let jets = tile.maps.map([&pass.jets], |[jets]| convert_jets(jets, &tile.points.jet, &self.jet))?;
            Ok((jets, pass))
        });
        let (tile_jets, passes): (Vec<_>, Vec<_>) = run_forward.collect::<Result<_>>()?;

        let (losses, adjoint) = compute_loss(&Tensor::cat(&tile_jets, 2)?)?;

        let run_backward = |(tile, pass): (&Tile, MlpPass)| {
            let adjoint = adjoint.narrow(2, tile.offset, tile.points.point_count())?;
            pass.backward(&tile.maps.map([&adjoint], |[adjoint]| convert_jets(adjoint, &self.jet, &tile.points.jet))?)
        };
        let mut tile_gradients =
            self.tiles.par_iter().zip(passes).with_max_len(1).map(run_backward).collect::<Result<Vec<_>>>()?;
        // Summing in tile order makes the result independent of the thread count.
        let mut gradients = tile_gradients.remove(0);
        for tile_gradient in tile_gradients {
            for (sum, term) in gradients.iter_mut().flatten().zip(tile_gradient.into_iter().flatten()) {
                *sum += term;
            }
        }
        Ok((losses, gradients))
    }
}

/// Converts each component's `channels` from the derivatives `source` to `target`. A missing derivative is zero.
fn convert_jets(channels: &[Value], source: &[MultiIndex], target: &[MultiIndex]) -> Vec<Value> {
    let mut converted = Vec::new();
    for component in channels.chunks(source.len()) {
        for orders in target {
            converted.push(source.binary_search(orders).map_or(Value::default(), |index| component[index]));
        }
    }
    converted
}
