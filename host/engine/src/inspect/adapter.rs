//! An adapter's weights, and what they would cost on each device that its base may go to.

use std::path::{Path, PathBuf};

use bulkhead_model::{AdapterCheckpoint, AdapterFootprint};
use bulkhead_scheduler::{DeviceId, ResidentId, ResidentKind, ResidentSpec};
use bulkhead_tokenizer::ChatTemplates;

use super::fingerprint::{digest, of_files};
use super::weights::WeightsInfo;
use crate::error::Error;

pub(crate) struct AdapterInfo {
    pub source: String,
    /// The same for names with the same adapter's files and the same copy of the base.
    pub id: ResidentId,
    pub checkpoint: AdapterCheckpoint,
    folder: PathBuf,
    /// One for each of the base's candidates.
    residents: Vec<ResidentSpec>,
}

impl AdapterInfo {
    pub(super) fn inspect(source: &str, folder: &Path, base: &WeightsInfo) -> Result<Self, Error> {
        let checkpoint = AdapterCheckpoint::open(folder, &base.checkpoint)?;
        let id = ResidentId(digest(&of_files(checkpoint.files().map(Path::to_owned).collect()), base.id));
        let residents = base.candidates.iter().map(|candidate| {
            let AdapterFootprint { device_bytes, host_bytes } = checkpoint.footprint(&*candidate.runtime)?;
            let kind = ResidentKind::Adapter { device: candidate.resident.device(), host_bytes };
            Ok(ResidentSpec { id, kind, bytes: device_bytes })
        });
        let residents = residents.collect::<Result<_, Error>>()?;
        Ok(Self { source: source.into(), id, checkpoint, folder: folder.into(), residents })
    }

    /// Trainers often save a tokenizer beside the adapter. It is not used, which matters if its template differs.
    pub(super) fn warn_of_own_template(&self, base: &ChatTemplates) {
        let own = ChatTemplates::read(&self.folder).ok().and_then(|templates| templates.default);
        if own.is_some() && own != base.default {
            tracing::warn!(
                adapter = self.source,
                "the adapter's folder has a chat template of its own, and chats get the base's; to use it, set \
                 `template` to `jinja` with that `source`"
            );
        }
    }

    pub fn on(&self, device: DeviceId) -> ResidentSpec {
        let resident = self.residents.iter().find(|resident| resident.device() == device);
        *resident.expect("an adapter is on the device of its base")
    }
}
