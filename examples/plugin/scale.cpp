// The operator ScaleBy, y = x * factor, as a TensorRT plugin library. Its kernel is in scale_kernel.cu.
#include <cstring>

#include "plugin_abi.h"

int launchScale(float const* x, float* y, int64_t count, float factor, void* stream);

namespace {

using namespace plugin_abi;

// TensorRT's parser matches these to a node's op_type and its attributes plugin_version and plugin_namespace.
constexpr char kName[] = "ScaleBy";
constexpr char kVersion[] = "1";
constexpr char kNamespace[] = "";

class ScaleBy : public Plugin, public Core, public Build, public Runtime {
public:
    explicit ScaleBy(float factor) : factor_(factor) {}

    Interface* getCapabilityInterface(Capability capability) override {
        switch (capability) {
            case Capability::kCORE: return static_cast<Core*>(this);
            case Capability::kBUILD: return static_cast<Build*>(this);
            case Capability::kRUNTIME: return static_cast<Runtime*>(this);
        }
        return nullptr;
    }
    Plugin* clone() override { return new ScaleBy(factor_); }

    char const* getPluginName() const override { return kName; }
    char const* getPluginVersion() const override { return kVersion; }
    char const* getPluginNamespace() const override { return kNamespace; }

    int32_t getNbOutputs() const override { return 1; }
    int32_t getOutputDataTypes(DataType* outputs, int32_t, DataType const* inputs, int32_t) const override {
        outputs[0] = inputs[0];
        return 0;
    }
    int32_t getOutputShapes(SymbolicDims const* inputs, int32_t, SymbolicDims const*, int32_t, SymbolicDims* outputs,
                            int32_t, void*) override {
        outputs[0] = inputs[0];
        return 0;
    }
    bool supportsFormatCombination(int32_t position, TensorRange const* ranges, int32_t, int32_t) override {
        Tensor const& tensor = ranges[position].tensor;
        return tensor.type == DataType::kFLOAT && tensor.format == TensorFormat::kLINEAR;
    }

    int32_t enqueue(Tensor const* tensors, Tensor const*, void const* const* inputs, void* const* outputs, void*,
                    void* stream) override {
        int64_t count = 1;
        for (int axis = 0; axis < tensors[0].dims.rank; ++axis) count *= tensors[0].dims.sizes[axis];
        auto x = static_cast<float const*>(inputs[0]);
        return launchScale(x, static_cast<float*>(outputs[0]), count, factor_, stream);
    }
    Plugin* attachToContext(void*) override { return clone(); }
    // These fields are stored in the engine, and passed to createPlugin when the engine is loaded.
    Fields const* getFieldsToSerialize() override { return &fields_; }

private:
    float factor_;
    Field field_{"factor", &factor_, FieldType::kFLOAT32, 1};
    Fields fields_{1, &field_};
};

class ScaleByCreator : public Creator {
public:
    Plugin* createPlugin(char const*, Fields const* given, Phase) override {
        for (int32_t index = 0; index < given->count; ++index) {
            Field const& field = given->items[index];
            if (std::strcmp(field.name, "factor") == 0 && field.type == FieldType::kFLOAT32 && field.data)
                return new ScaleBy(*static_cast<float const*>(field.data));
        }
        return nullptr;
    }
    // Lists the node attributes that the parser passes to createPlugin.
    Fields const* getFieldNames() override { return &fields_; }
    char const* getPluginName() const override { return kName; }
    char const* getPluginVersion() const override { return kVersion; }
    char const* getPluginNamespace() const override { return kNamespace; }

private:
    Field field_{"factor", nullptr, FieldType::kFLOAT32, 1};
    Fields fields_{1, &field_};
};

ScaleByCreator creator;

}  // namespace

extern "C" void setLoggerFinder(void*) {}

extern "C" Interface* const* getCreators(int32_t& count) {
    static Interface* const creators[] = {&creator};
    count = 1;
    return creators;
}
