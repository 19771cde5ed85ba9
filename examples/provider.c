// The smallest plugin provider that runs Loop with a helper from ortgpu_helpers, in host memory.
// docs/helper-structs.md builds and runs it. A Scan takes the same steps with CreateScanKernel.
#include <onnxruntime_c_api.h>
#include <string.h>

#define NAME "ExampleExecutionProvider"
#define TRY(call) do { OrtStatus* status = (call); if (status) return status; } while (0)

static const OrtApi* api;
static const OrtEpApi* ep_api;
static OrtKernelRegistry* registry;

// Set from Python. It returns `LoopKernelHelper(...).address`: each kernel needs its own helper.
OrtLoopKernelHelper* (*new_loop_helper)(void);

static OrtStatus* create_loop(void* state, const OrtKernelInfo* info, OrtKernelImpl** kernel) {
  OrtLoopKernelHelper* helper = new_loop_helper();
  OrtStatus* status = ep_api->CreateLoopKernel(info, helper, kernel);
  if (status) helper->Release(helper);  // Only on success does ORT take it over.
  return status;
}

static OrtStatus* make_registry(void) {
  OrtKernelDefBuilder* builder;
  OrtKernelDef* loop;
  TRY(ep_api->CreateKernelRegistry(&registry));
  TRY(ep_api->CreateKernelDefBuilder(&builder));
  TRY(ep_api->KernelDefBuilder_SetOperatorType(builder, "Loop"));
  TRY(ep_api->KernelDefBuilder_SetDomain(builder, ""));
  TRY(ep_api->KernelDefBuilder_SetSinceVersion(builder, 1, 1000));
  TRY(ep_api->KernelDefBuilder_SetExecutionProvider(builder, NAME));
  TRY(ep_api->KernelDefBuilder_SetInputMemType(builder, 0, OrtMemTypeCPUInput));  // the trip count
  TRY(ep_api->KernelDefBuilder_SetInputMemType(builder, 1, OrtMemTypeCPUInput));  // the condition
  TRY(ep_api->KernelDefBuilder_Build(builder, &loop));
  OrtStatus* status = ep_api->KernelRegistry_AddKernel(registry, loop, create_loop, NULL);
  ep_api->ReleaseKernelDef(loop);
  ep_api->ReleaseKernelDefBuilder(builder);
  return status;
}

static OrtStatus* claim_loops(OrtEp* self, const OrtGraph* graph, OrtEpGraphSupportInfo* support) {
  size_t count;
  TRY(api->Graph_GetNumNodes(graph, &count));
  const OrtNode* nodes[count + 1];
  TRY(api->Graph_GetNodes(graph, nodes, count));
  for (size_t i = 0; i < count; i++) {
    const char* type;
    TRY(api->Node_GetOperatorType(nodes[i], &type));
    if (!strcmp(type, "Loop")) TRY(ep_api->EpGraphSupportInfo_AddSingleNode(support, nodes[i]));
  }
  return NULL;
}

static const char* ep_name(const OrtEp* self) { return NAME; }
static OrtStatus* get_registry(OrtEp* self, const OrtKernelRegistry** out) { return *out = registry, NULL; }
static OrtEp provider = {
    .ort_version_supported = 25, .GetName = ep_name, .GetCapability = claim_loops, .GetKernelRegistry = get_registry};

static OrtStatus* offer_cpu(OrtEpFactory* self, const OrtHardwareDevice* const* found, size_t count,
                            OrtEpDevice** out, size_t room, size_t* made) {
  *made = 0;
  for (size_t i = 0; i < count && room && !*made; i++)
    if (api->HardwareDevice_Type(found[i]) == OrtHardwareDeviceType_CPU)
      TRY(ep_api->CreateEpDevice(self, found[i], NULL, NULL, &out[(*made)++]));
  return NULL;
}

static OrtStatus* create_ep(OrtEpFactory* self, const OrtHardwareDevice* const* devices,
                            const OrtKeyValuePairs* const* metadata, size_t count,
                            const OrtSessionOptions* options, const OrtLogger* logger, OrtEp** out) {
  return *out = &provider, NULL;
}

static void release_ep(OrtEpFactory* self, OrtEp* ep) {}
static const char* factory_name(const OrtEpFactory* self) { return NAME; }
static const char* version(const OrtEpFactory* self) { return "1.0.0"; }
static uint32_t vendor_id(const OrtEpFactory* self) { return 0; }
static bool has_streams(const OrtEpFactory* self) { return false; }
static OrtStatus* no_copier(OrtEpFactory* self, OrtDataTransferImpl** out) { return *out = NULL, NULL; }
static OrtEpFactory factory = {
    .ort_version_supported = 25, .GetName = factory_name, .GetVendor = factory_name, .GetVendorId = vendor_id,
    .GetVersion = version, .GetSupportedDevices = offer_cpu, .CreateEp = create_ep, .ReleaseEp = release_ep,
    .IsStreamAware = has_streams, .CreateDataTransfer = no_copier};

OrtStatus* CreateEpFactories(const char* name, const OrtApiBase* base, const OrtLogger* logger,
                             OrtEpFactory** out, size_t room, size_t* made) {
  api = base->GetApi(25), ep_api = api->GetEpApi();
  out[0] = &factory, *made = 1;
  return make_registry();
}

OrtStatus* ReleaseEpFactory(OrtEpFactory* self) { return ep_api->ReleaseKernelRegistry(registry), NULL; }
