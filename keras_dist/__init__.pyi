# Written by api_gen.py from the export marks in the source. Do not edit.

from .adapters.packed import packed as packed
from .checkpoint.quantized_loading import quantize_on_load as quantize_on_load
from .cluster.startup import initialize as initialize
from .cluster.startup import process_id as process_id
from .cluster.startup import num_processes as num_processes
from .core.errors import LayoutWarning as LayoutWarning
from .core.hardware import Hardware as Hardware
from .distributions.auto_parallel import AutoParallel as AutoParallel
from .distributions.data_parallel import DataParallel as DataParallel
from .distributions.fully_sharded import FullyShardedDataParallel as FullyShardedDataParallel
from .distributions.model_parallel import ModelParallel as ModelParallel
from .model.copying import copy_weights as copy_weights
from .model.preparation import distribute as distribute
from .ops.manual.regions import enable_manual_sharding as enable_manual_sharding
from .ops.manual.regions import disable_manual_sharding as disable_manual_sharding
from .sharding.device_mesh import DeviceMesh as DeviceMesh
from .sharding.devices import use_virtual_devices as use_virtual_devices
from .sharding.devices import list_devices as list_devices
from .sharding.devices import tpu_devices as tpu_devices
from .sharding.devices import gpu_devices as gpu_devices
from .sharding.hybrid_mesh import HybridMesh as HybridMesh
from .sharding.layout_map import LayoutMap as LayoutMap
from .sharding.tensor_layout import TensorLayout as TensorLayout
from .sharding.tensor_layout import get_layout as get_layout
from .sharding.tensor_layout import distribute_tensor as distribute_tensor
from .tools.dry_run import dry_run as dry_run
from .tools.packing import pack as pack
from .tools.search import search as search
from .tools.summary import summary as summary
from .tools.variable_map import get_variable_map as get_variable_map
from .tools.visualize import visualize as visualize
from . import callbacks as callbacks
from . import collectives as collectives
from . import layers as layers
from . import metrics as metrics
from . import ops as ops
from . import optimizers as optimizers

__version__: str
