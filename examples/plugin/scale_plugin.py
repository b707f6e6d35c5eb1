"""The operator ScaleBy, y = x * factor, as a Python plugin. Importing this file registers it.

Running the engine needs CuPy. Building needs CuPy only if TensorRT times the plugin, which classic TensorRT may do.
"""

import math
import sys

import numpy as np

# Use the same TensorRT package as the program that imports this file.
if "tensorrt_rtx" in sys.modules:
    import tensorrt_rtx as trt
else:
    import tensorrt as trt

NAME, VERSION, NAMESPACE = "ScaleBy", "1", ""


class ScaleBy(trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime):
    def __init__(self, factor):
        for base in (trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime):
            base.__init__(self)
        self.plugin_name, self.plugin_version, self.plugin_namespace = NAME, VERSION, NAMESPACE
        self.num_outputs = 1
        self.factor = np.array([factor], np.float32)

    def get_capability_interface(self, capability):
        return self

    def clone(self):
        return ScaleBy(self.factor[0])

    def get_output_data_types(self, input_types):
        return [input_types[0]]

    def get_output_shapes(self, inputs, shape_inputs, expression_builder):
        return [trt.DimsExprs(inputs[0])]

    def supports_format_combination(self, position, ranges, num_inputs):
        tensor = ranges[position].desc
        return tensor.type == trt.float32 and tensor.format == trt.TensorFormat.LINEAR

    def configure_plugin(self, inputs, outputs):
        pass

    def on_shape_change(self, inputs, outputs):
        pass

    def attach_to_context(self, context):
        return self.clone()

    def get_fields_to_serialize(self):
        return trt.PluginFieldCollection([trt.PluginField("factor", self.factor, trt.PluginFieldType.FLOAT32)])

    def enqueue(self, input_tensors, output_tensors, inputs, outputs, workspace, stream):
        import cupy

        count = math.prod(input_tensors[0].dims)

        def array_at(address):
            memory = cupy.cuda.UnownedMemory(address, count * 4, self)
            return cupy.ndarray(count, cupy.float32, cupy.cuda.MemoryPointer(memory, 0))

        with cupy.cuda.ExternalStream(stream):
            cupy.multiply(array_at(inputs[0]), self.factor[0], out=array_at(outputs[0]))


class ScaleByCreator(trt.IPluginCreatorV3One):
    def __init__(self):
        trt.IPluginCreatorV3One.__init__(self)
        self.name, self.plugin_version, self.plugin_namespace = NAME, VERSION, NAMESPACE
        factor = trt.PluginField("factor", np.array([], np.float32), trt.PluginFieldType.FLOAT32)
        self.field_names = trt.PluginFieldCollection([factor])

    def create_plugin(self, name, fields, phase):
        return ScaleBy(next(field.data[0] for field in fields if field.name == "factor"))


creator = ScaleByCreator()  # Keep a reference, because TensorRT's registry does not keep the creator alive.
trt.get_plugin_registry().register_creator(creator, NAMESPACE)
