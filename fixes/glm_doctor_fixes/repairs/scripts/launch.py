"""Scripts that split their model over the GPUs, and are then started once for each."""

from __future__ import annotations

import re
from collections.abc import Iterator

from glm_doctor_quant.common.text import Text

from ...editing.commands import launches
from ...editing.scopes import OUTSIDE
from ...editing.source import Edit, Source, calls, constant, keyword
from ...folder import Folder
from ...repair import Defect, Severity, repair_list
from .edits import BY_HAND, Rewrite, report, use
from .flow import AUTOMATIC_MAPS, is_conditional, model_loads, trace_values, trains

REPAIRS, repair = repair_list()
USAGE = re.compile(r"(?:CUDA_VISIBLE_DEVICES=|torchrun |accelerate launch |deepspeed |python\S* -m )(?:.*\\\r?\n)*.*")
DISTRIBUTED = ("init_process_group", "DistributedDataParallel", "DDP", "init_distributed")
NO_MAP = Text(
    'With DeepSpeed ZeRO-3 or FSDP, remove `device_map`. Else write `device_map={"": local_rank}`.',
    '使用 DeepSpeed ZeRO-3 或 FSDP 时请去掉 `device_map`，否则改为 `device_map={"": local_rank}`。',
)


def _is_launched(folder: Folder, script: Source) -> bool:
    """Whether a command starts it in several processes. A usage note in the script counts too."""
    notes = (match[0] for match in USAGE.finditer(script.text))
    own = [launch for note in notes for launch in launches(note) if f"/{script.name}".endswith(f"/{launch.script}")]
    return any(launch.is_in_several_processes for launch in (*folder.project.launches.get(script.name, ()), *own))


@repair(
    "one-replica-a-process",
    "under a launcher, load the whole model onto the process's own GPU",
    "在多进程启动时把整个模型加载到本进程的 GPU",
)
def one_replica_a_process(folder: Folder) -> Iterator[Defect]:
    for script in folder.scripts:
        if "device_map" not in script.text or not trains(script):
            continue
        is_launched = _is_launched(folder, script) or calls(script.tree, *DISTRIBUTED)
        if not (is_launched or re.search(r"LOCAL_RANK|local_rank|WORLD_SIZE", script.text)):
            continue
        maps = {given: load for load in model_loads(script) if (given := keyword(load, "device_map"))}
        trace = trace_values(script, maps)
        automatic = trace.leading_to(end for end in trace.ends if constant(end) in AUTOMATIC_MAPS)
        automatic -= trace.leading_to(e for e in trace.ends if e is not OUTSIDE and constant(e) not in AUTOMATIC_MAPS)
        chosen = trace.leading_to(end for end in trace.ends if end is OUTSIDE)
        may_shard = re.search(r"(?i)deepspeed|fsdp", script.text)
        for device_map, load in maps.items():
            if device_map not in automatic or is_conditional(script, load):
                continue
            rewrite = BY_HAND
            if not may_shard and device_map not in chosen and (spelling := use(script, "os", load.func)):
                os, imports = spelling
                start = script.span(device_map)[0]
                own = f'{{"": int({os}.environ["LOCAL_RANK"])}} if int({os}.environ.get("WORLD_SIZE", 1)) > 1 else '
                rewrite = Rewrite.of(Edit(start, start, own), *imports, safe=False)  # one GPU may not hold the model
            advice = None if rewrite.edits else NO_MAP
            severity: Severity = "error" if is_launched and device_map not in chosen else "warning"
            yield report("device-map-under-distributed", script, device_map, rewrite, advice, severity)
