//! The set of files that ParaView opens.
//!
//! `OUT.vtu` has every point, with time as an extra direction below three space dimensions. On a space-time grid,
//! `OUT.pvd` also lists one file per time, in the directory `OUT.frames`. No file of an earlier run remains.

use std::fs::File;
use std::io::{self, BufWriter};
use std::path::{Path, PathBuf};

use super::vtu::{Piece, write_document};
use crate::error::{Error, Result};
use crate::fs::{AtomicFile, TemporaryPath, sync_directory};
use crate::problem::Points;
use crate::solver::{Quantities, Solution};

/// A vtu file's values are all held in memory, several times over.
const MAX_VALUE_COUNT: usize = 100_000_000;

pub(super) struct ParaviewFiles {
    grid_file: AtomicFile,
    collection_file: AtomicFile,
    frame_directory: PathBuf,
    /// Holds the new frames until all are complete.
    staging_directory: Option<TemporaryPath>,
    frame_count: usize,
}

fn format_frame_name(index: usize) -> String {
    format!("{index:04}.vtu")
}

impl ParaviewFiles {
    pub fn new(path: &Path) -> Result<Self> {
        let files = Self {
            grid_file: AtomicFile::new(path)?,
            collection_file: AtomicFile::new(path.with_extension("pvd"))?,
            frame_directory: path.with_extension("frames"),
            staging_directory: None,
            frame_count: 0,
        };
        // Each existing frame will be replaced or removed.
        if files.frame_directory.exists() {
            AtomicFile::new(files.get_frame_path(0))?;
            for index in files.list_existing_frames()? {
                AtomicFile::new(files.get_frame_path(index))?;
            }
        }
        Ok(files)
    }

    fn get_frame_path(&self, index: usize) -> PathBuf {
        self.frame_directory.join(format_frame_name(index))
    }

    /// The indices of the files in the frame directory that are named as frames.
    fn list_existing_frames(&self) -> Result<Vec<usize>> {
        let entries = self.frame_directory.read_dir().map_err(Error::file("read", &self.frame_directory))?;
        let parse_index = |entry: io::Result<std::fs::DirEntry>| {
            let name = entry.ok()?.file_name().into_string().ok()?;
            name.strip_suffix(".vtu")?.parse().ok().filter(|&index| format_frame_name(index) == name)
        };
        Ok(entries.filter_map(parse_index).collect())
    }

    /// The path of a frame as the collection has it.
    fn format_frame_reference(&self, index: usize) -> String {
        let directory_name = self.frame_directory.file_name().unwrap_or_default().to_string_lossy();
        format!("{directory_name}/{}", format_frame_name(index))
    }

    /// Writes every file under a temporary name.
    pub fn write(&mut self, solution: &Solution, quantities: &Quantities, points: &Points) -> Result<()> {
        let value_count = points.points.len() * quantities.names().len();
        if value_count > MAX_VALUE_COUNT {
            return Err(Error::Input(format!(
                "cannot write `{}`: its {value_count} values are past the limit of {MAX_VALUE_COUNT}; use a coarser \
                 `grid`, or write `.npz`",
                self.grid_file.path().display()
            )));
        }
        let program = solution.task.program();
        let space_axes: Vec<_> = program.space_axes().collect();
        let mut piece = Piece {
            solution,
            quantities,
            points: points.points.to_vec(),
            directions: space_axes.iter().copied().chain(program.time).take(3).collect(),
            grid_indices: points.grid_indices.as_deref().map(<[_]>::to_vec),
        };
        if let Some(time) = program.time.filter(|_| !space_axes.is_empty())
            && let Some(grid_indices) = points.grid_indices.as_deref().filter(|indices| !indices.is_empty())
        {
            let mut order: Vec<_> = (0..grid_indices.len()).collect();
            order.sort_by_key(|&point| grid_indices[point][time]);
            let build_frame = |point_indices: &[usize]| Piece {
                solution,
                quantities,
                points: point_indices.iter().map(|&point| points.points[point]).collect(),
                directions: space_axes.clone(),
                grid_indices: Some(point_indices.iter().map(|&point| grid_indices[point]).collect()),
            };
            let frames = order.chunk_by(|&a, &b| grid_indices[a][time] == grid_indices[b][time]).map(build_frame);
            // With three space dimensions no direction is left for time, so `OUT.vtu` holds the last frame.
            if space_axes.len() == 3 {
                piece = frames.clone().next_back().expect("the grid has a point");
            }
            self.write_series(frames, time)?;
        }
        self.grid_file.append(|writer| piece.write(writer))
    }

    fn write_series<'a>(&mut self, frames: impl Iterator<Item = Piece<'a>>, time_axis: usize) -> Result<()> {
        // The lock on the collection also covers this directory, so an existing one was left by a killed process.
        let staging_path = self.collection_file.temporary_path().unwrap_or(&self.frame_directory).with_extension("d");
        let mut times = Vec::new();
        let write_frames = || {
            let (directory, ()) = TemporaryPath::create(staging_path, |path| std::fs::create_dir_all(path))?;
            for (index, frame) in frames.enumerate() {
                let mut writer = BufWriter::new(File::create(directory.path().join(format_frame_name(index)))?);
                frame.write(&mut writer)?;
                writer.into_inner()?.sync_all()?;
                times.push(frame.points[0][time_axis]);
            }
            Ok(directory)
        };
        self.staging_directory = Some(write_frames().map_err(Error::file("write", &self.frame_directory))?);
        self.frame_count = times.len();
        let references: Vec<_> = (0..times.len()).map(|index| self.format_frame_reference(index)).collect();
        self.collection_file.append(|writer| {
            write_document(writer, "Collection", |xml| {
                for (time, reference) in times.iter().zip(&references) {
                    let attributes = [("timestep", &*time.to_string()), ("file", reference)];
                    xml.create_element("DataSet").with_attributes(attributes).write_empty()?;
                }
                Ok(())
            })
        })
    }

    /// Moves the new files to their paths, and removes those of an earlier run that they do not replace.
    pub fn commit(self) -> Result<()> {
        let mut stale_paths = Vec::new();
        if self.frame_directory.exists() {
            let stale_frames = self.list_existing_frames()?.into_iter().filter(|&index| index >= self.frame_count);
            stale_paths.extend(stale_frames.map(|index| self.get_frame_path(index)));
        }
        if let Some(staging_directory) = &self.staging_directory {
            let move_frames = || {
                std::fs::create_dir_all(&self.frame_directory)?;
                for index in 0..self.frame_count {
                    let staged_path = staging_directory.path().join(format_frame_name(index));
                    std::fs::rename(staged_path, self.get_frame_path(index))?;
                }
                sync_directory(&self.frame_directory)
            };
            move_frames().map_err(Error::file("write", &self.frame_directory))?;
            self.collection_file.commit()?;
        } else {
            // A collection that does not list these frames is the user's own.
            let reference = self.format_frame_reference(0);
            let path = self.collection_file.path();
            if std::fs::read_to_string(path).is_ok_and(|text| text.contains(&*quick_xml::escape::escape(&reference))) {
                stale_paths.push(path.to_owned());
            }
        }
        self.grid_file.commit()?;
        for path in stale_paths {
            std::fs::remove_file(&path).map_err(Error::file("remove", &path))?;
        }
        // This fails, as intended, unless the directory is empty.
        let _ = std::fs::remove_dir(&self.frame_directory);
        Ok(())
    }
}
