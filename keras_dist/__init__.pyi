# Written by api_gen.py from the export marks in the source. Do not edit.

from .distributions.auto_parallel import AutoParallel as AutoParallel
from .distributions.data_parallel import DataParallel as DataParallel
from .distributions.fully_sharded import FullyShardedDataParallel as FullyShardedDataParallel
from .distributions.model_parallel import ModelParallel as ModelParallel
from .layout.device_mesh import DeviceMesh as DeviceMesh
from .layout.devices import use_virtual_devices as use_virtual_devices
from .layout.devices import list_devices as list_devices
from .layout.devices import tpu_devices as tpu_devices
from .layout.devices import gpu_devices as gpu_devices
from .layout.hybrid_mesh import HybridMesh as HybridMesh
from .layout.layout_map import LayoutMap as LayoutMap
from .layout.placing import distribute as distribute
from .layout.processes import initialize as initialize
from .layout.processes import process_id as process_id
from .layout.processes import num_processes as num_processes
from .layout.tensor_layout import TensorLayout as TensorLayout
from .layout.tensor_layout import get_layout as get_layout
from .layout.tensor_layout import distribute_tensor as distribute_tensor
from .manual.regions import enable_manual_sharding as enable_manual_sharding
from .manual.regions import disable_manual_sharding as disable_manual_sharding
from .specs.hardware import Hardware as Hardware
from .specs.problems import LayoutWarning as LayoutWarning
from .tools.dry_run import dry_run as dry_run
from .tools.summary import summary as summary
from .tools.variable_map import get_variable_map as get_variable_map
from .tools.visualize import visualize as visualize
from . import callbacks as callbacks
from . import collectives as collectives

__version__: str
