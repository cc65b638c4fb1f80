using System;
using System.Collections.Generic;
using System.IO;
using System.Reflection;
using System.Reflection.Emit;
using System.Runtime.CompilerServices;
using System.Runtime.Loader;
using System.Text;
using System.Threading;
using Job = System.Func<System.Func<long, int>, int>;

/// Compiles and frees one method after another, each under a name that its thread has too.
public static class Reuse
{
    static readonly HashSet<nint> Handles = [];

    static Job Dynamic(int number)
    {
        var method = new DynamicMethod($"work{number}", typeof(int), [typeof(Func<long, int>)]);
        var code = method.GetILGenerator();
        code.Emit(OpCodes.Ldarg_0);
        code.Emit(OpCodes.Ldc_I8, 3_000_000L);
        code.Emit(OpCodes.Callvirt, typeof(Func<long, int>).GetMethod("Invoke"));
        code.Emit(OpCodes.Not);
        code.Emit(OpCodes.Ret);
        var describe = typeof(DynamicMethod).GetMethod("GetMethodDescriptor", BindingFlags.NonPublic | BindingFlags.Instance);
        Handles.Add(((RuntimeMethodHandle)describe.Invoke(method, null)).Value);
        return method.CreateDelegate<Job>();
    }

    static Job Collectible(int number)
    {
        var text = File.ReadAllText(typeof(Shop.Library).Assembly.Location, Encoding.Latin1);
        var context = new AssemblyLoadContext(null, isCollectible: true);
        var assembly = context.LoadFromStream(new MemoryStream(Encoding.Latin1.GetBytes(text.Replace("work000", $"work{number}"))));
        var method = assembly.GetType("Shop.Library").GetMethod($"work{number}");
        Handles.Add(method.MethodHandle.Value);
        context.Unload();
        return method.CreateDelegate<Job>();
    }

    [MethodImpl(MethodImplOptions.NoInlining)]
    static void RunOnce(Job job, int number)
    {
        var thread = new Thread(() => job(Oracle.spin)) { Name = $"job{number}" };
        thread.Start();
        thread.Join();
    }

    [MethodImpl(MethodImplOptions.NoInlining)]
    static void RunOnce(bool isDynamic, int number) => RunOnce(isDynamic ? Dynamic(number) : Collectible(number), number);

    [MethodImpl(MethodImplOptions.NoInlining)]
    static void Drop(bool isDynamic) => _ = isDynamic ? Dynamic(999) : Collectible(999);

    public static void Run(bool isDynamic)
    {
        const int First = 100, Count = 100;
        // The first reservation of addresses may have to be used up.
        for (int count = 0; count == Handles.Count && count < 20_000; count++)
        {
            Drop(isDynamic);
            GC.Collect();
            GC.WaitForPendingFinalizers();
        }
        Handles.Clear();
        for (int number = First; number < First + Count; number++)
        {
            RunOnce(isDynamic, number);
            GC.Collect();
            GC.WaitForPendingFinalizers();
        }
        Console.WriteLine(Handles.Count < Count ? "addresses were used again" : "each address was new");
    }
}
