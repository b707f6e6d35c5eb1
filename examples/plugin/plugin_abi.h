// The part of TensorRT's plugin interface that this example uses. It is declared here because TensorRT's wheels contain
// no headers. Only the binary layout matters, which is the order of members and of virtual functions. If you have
// TensorRT's SDK, include <NvInfer.h> instead.
#pragma once

#include <cstddef>
#include <cstdint>

namespace plugin_abi {

enum class DataType : int32_t { kFLOAT = 0 };
enum class TensorFormat : int32_t { kLINEAR = 0 };
enum class FieldType : int32_t { kFLOAT32 = 1 };
enum class Capability : int32_t { kCORE, kBUILD, kRUNTIME };
enum class Phase : int32_t { kBUILD, kRUNTIME };

constexpr int kMaxRank = 8;

struct Dims {
    int32_t rank;
    int64_t sizes[kMaxRank];
};

struct SymbolicDims {
    int32_t rank;
    void const* sizes[kMaxRank];
};

struct Tensor {
    Dims dims;
    DataType type;
    TensorFormat format;
    float scale;
};

struct TensorRange {
    Tensor tensor;
    Dims min, max, opt;
};

struct Field {
    char const* name;
    void const* data;
    FieldType type;
    int32_t length;
};

struct Fields {
    int32_t count;
    Field const* items;
};

struct InterfaceInfo {
    char const* kind;
    int32_t major, minor;
};

struct Interface {
    virtual int32_t getAPILanguage() const { return 0; }  // C++
    virtual InterfaceInfo getInterfaceInfo() const = 0;
    virtual ~Interface() = default;
};

struct Plugin : Interface {
    InterfaceInfo getInterfaceInfo() const override { return {"PLUGIN", 1, 0}; }
    virtual Interface* getCapabilityInterface(Capability) = 0;
    virtual Plugin* clone() = 0;
};

struct Core : Interface {
    InterfaceInfo getInterfaceInfo() const override { return {"PLUGIN_V3ONE_CORE", 1, 0}; }
    virtual char const* getPluginName() const = 0;
    virtual char const* getPluginVersion() const = 0;
    virtual char const* getPluginNamespace() const = 0;
};

struct Build : Interface {
    InterfaceInfo getInterfaceInfo() const override { return {"PLUGIN_V3ONE_BUILD", 1, 0}; }
    virtual int32_t configurePlugin(TensorRange const*, int32_t, TensorRange const*, int32_t) { return 0; }
    virtual int32_t getOutputDataTypes(DataType* outputs, int32_t, DataType const* inputs, int32_t) const = 0;
    virtual int32_t getOutputShapes(SymbolicDims const* inputs, int32_t, SymbolicDims const* shapeInputs, int32_t,
                                    SymbolicDims* outputs, int32_t, void* expressionBuilder) = 0;
    virtual bool supportsFormatCombination(int32_t position, TensorRange const* inputsThenOutputs, int32_t,
                                           int32_t) = 0;
    virtual int32_t getNbOutputs() const = 0;
    virtual size_t getWorkspaceSize(TensorRange const*, int32_t, TensorRange const*, int32_t) const { return 0; }
    virtual int32_t getValidTactics(int32_t*, int32_t) { return 0; }
    virtual int32_t getNbTactics() { return 0; }
    virtual char const* getTimingCacheID() { return nullptr; }
    virtual int32_t getFormatCombinationLimit() { return 100; }
    virtual char const* getMetadataString() { return nullptr; }
};

struct Runtime : Interface {
    InterfaceInfo getInterfaceInfo() const override { return {"PLUGIN_V3ONE_RUNTIME", 1, 0}; }
    virtual int32_t setTactic(int32_t) { return 0; }
    virtual int32_t onShapeChange(Tensor const*, int32_t, Tensor const*, int32_t) { return 0; }
    virtual int32_t enqueue(Tensor const* inputTensors, Tensor const* outputTensors, void const* const* inputs,
                            void* const* outputs, void* workspace, void* stream) = 0;
    virtual Plugin* attachToContext(void* context) = 0;
    virtual Fields const* getFieldsToSerialize() = 0;
};

struct Creator : Interface {
    InterfaceInfo getInterfaceInfo() const override { return {"PLUGIN CREATOR_V3ONE", 1, 0}; }
    virtual Plugin* createPlugin(char const* layerName, Fields const*, Phase) = 0;
    virtual Fields const* getFieldNames() = 0;
    virtual char const* getPluginName() const = 0;
    virtual char const* getPluginVersion() const = 0;
    virtual char const* getPluginNamespace() const = 0;
};

}  // namespace plugin_abi
