// A native method that calls back into Java.
#include <jni.h>

static __attribute__((noinline)) jint relay_call(JNIEnv *java, jclass scenes)
{
	static jmethodID callback;

	callback = callback ?: (*java)->GetStaticMethodID(java, scenes, "callback", "()I");
	return (*java)->CallStaticIntMethod(java, scenes, callback) + 1;
}

JNIEXPORT jint JNICALL Java_Scenes_relay(JNIEnv *java, jclass scenes)
{
	return relay_call(java, scenes) + 1;
}
