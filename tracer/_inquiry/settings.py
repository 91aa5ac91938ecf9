"""When each parameter, buffer and optimizer's state last got its values other than by training."""

from collections.abc import Sequence

from torch import Tensor

from nandbg._format.inquiry import Setting
from nandbg.tracer._probes.storages import StorageTable
from nandbg.tracer._probes.writer import RecordWriter
from nandbg.tracer._torch.notes import note_on, set_note
from nandbg.tracer._torch.tensors import dense_part, dense_parts

_NOTE, _TRAINED = "_nandbg_setting", "_nandbg_trained"


class Settings:
    """Notes it on each storage, since an update hides the write that came before it."""

    def __init__(self, storages: StorageTable, writer: RecordWriter) -> None:
        self._storages, self._writer = storages, writer
        self._owner = object()  # tells these notes from those of an earlier install()

    def loaded(self, tensors: Sequence[Tensor], site: int) -> None:
        for dense in dense_parts(tensors):
            self._note(dense, site)

    def before_training(self, parameters: Sequence[Tensor]) -> bool:
        """Returns whether any of them has been made or loaded since it was last trained."""
        are_new = False
        for dense in dense_parts(parameters):
            if self.of(dense) is None:
                self._note(dense, 0)
            if note_on(dense, _TRAINED) is not (setting := self.of(dense)):
                set_note(dense, _TRAINED, setting)
                are_new = True
        return are_new

    def of(self, tensor: Tensor) -> Setting | None:
        dense = dense_part(tensor)
        owner, setting = (dense is not None and note_on(dense, _NOTE)) or (None, None)
        return setting if owner is self._owner else None

    def _note(self, dense: Tensor, site: int) -> None:
        record = self._storages.writer(dense)
        setting = Setting(record=record, step=self._writer.step, load_site=site)
        set_note(dense, _NOTE, (self._owner, setting))
