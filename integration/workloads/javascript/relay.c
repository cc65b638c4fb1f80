// An add-on that calls back into JavaScript.
#include <node_api.h>

static __attribute__((noinline)) napi_value relay_call(napi_env node, napi_value function)
{
	napi_value result;

	napi_call_function(node, function, function, 0, NULL, &result);
	return result;
}

static napi_value relay(napi_env node, napi_callback_info call)
{
	size_t count = 1;
	napi_value function;

	napi_get_cb_info(node, call, &count, &function, NULL, NULL);
	return relay_call(node, function) ? function : NULL;
}

NAPI_MODULE_INIT()
{
	napi_value function;

	napi_create_function(env, "relay", NAPI_AUTO_LENGTH, relay, NULL, &function);
	napi_set_named_property(env, exports, "relay", function);
	return exports;
}
