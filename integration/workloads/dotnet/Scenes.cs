using System;
using System.Collections.Generic;
using System.Linq;
using System.Reflection;
using System.Reflection.Emit;
using System.Runtime.CompilerServices;
using System.Runtime.InteropServices;
using System.Threading;
using System.Threading.Tasks;

namespace Shop;

/// Each way to call a method, so often that each tier has its turn.
public static class Scenes
{
    const MethodImplOptions Apart = MethodImplOptions.NoInlining;
    static int total;

    [DllImport("relay")]
    static extern unsafe int relay_call(delegate* unmanaged<int> callback);

    [UnmanagedCallersOnly]
    static int Callback() => Oracle.Probe() + 1;

    [MethodImpl(Apart)]
    static unsafe int Relay() => relay_call(&Callback) + 1;

    [MethodImpl(Apart)]
    static int Größe(int depth) => (depth == 0 ? Oracle.Probe() : Größe(depth - 1)) + 1;

    [MethodImpl(Apart)]
    static int OnStack(int count)
    {
        Span<int> numbers = stackalloc int[count];
        numbers[^1] = Oracle.Probe();
        return numbers[^1];
    }

    [MethodImpl(Apart)]
    static void Fail() => throw new InvalidOperationException();

    [MethodImpl(Apart)]
    static int Handle()
    {
        try
        {
            try { Fail(); }
            finally { total += Oracle.InHandler() + Oracle.Probe(); }
        }
        catch (InvalidOperationException)
        {
            // The optimiser of .NET 8 records one line for a whole `catch`, and none if it begins with an inlined call.
            total++; total += Oracle.InHandler() + Oracle.Probe();
        }
        finally
        {
            total += Oracle.InHandler() + Oracle.Probe();
        }
        return total;
    }

    static IEnumerable<int> Items()
    {
        yield return 1;
        yield return Oracle.Probe();
    }

    /// It is called once, so only on-stack replacement can optimise it.
    static int LongLoop()
    {
        int sum = 0;
        for (int round = 0; round < 200_000; round++)
        {
            if (round % 50_000 == 0) sum += Oracle.Probe();
        }
        return sum;
    }

    static void CallProbe(ILGenerator code)
    {
        code.Emit(OpCodes.Call, typeof(Oracle).GetMethod("Probe"));
        code.Emit(OpCodes.Not);
        code.Emit(OpCodes.Ret);
    }

    static Func<int> Dynamic()
    {
        var method = new DynamicMethod("Discount", typeof(int), null, typeof(Scenes).Module);
        CallProbe(method.GetILGenerator());
        return method.CreateDelegate<Func<int>>();
    }

    static Func<int> Emitted()
    {
        var module = AssemblyBuilder.DefineDynamicAssembly(new("Proxies"), AssemblyBuilderAccess.Run).DefineDynamicModule("Proxies");
        var (first, second) = (module.DefineType("Shop.Proxy"), module.DefineType("Shop.Other"));
        const MethodAttributes Static = MethodAttributes.Public | MethodAttributes.Static;
        CallProbe(second.DefineMethod("Unused", Static, typeof(int), null).GetILGenerator());
        CallProbe(first.DefineMethod("Forward", Static, typeof(int), null).GetILGenerator());
        second.CreateType();
        return first.CreateType().GetMethod("Forward").CreateDelegate<Func<int>>();
    }

    public static void Play(int rounds)
    {
        var discount = Dynamic();
        Func<int>[] scenes =
        [
            Relay,
            Handle,
            // Beyond a dynamic method, the stack traces of .NET 8 have no lines.
            () => Task.Run(discount).Result,
            Emitted(),
            () => Größe(3),
            () => OnStack(100),
            () => Items().Sum(),
            () => new Cart().Price().Result,
            () => new Cart.Box<string>().Open<Guid>() + new Cart.Box<Cart.Item>().Open<object>(),
            () => Library.Apply(Oracle.Probe),
            // The framework has the first instance compiled ahead of time, and the second is compiled here.
            () => new List<string> { "" }.FindIndex(_ => Oracle.Probe() > 0),
            () => new List<Cart.Item> { new() }.FindIndex(_ => Oracle.Probe() > 0),
        ];
        total += LongLoop();
        for (int round = 0; round < rounds; round++)
        {
            foreach (var scene in scenes) total += scene();
            // The next tier is compiled only after a pause in compiling.
            if (round % 40 == 0) Thread.Sleep(150);
        }
    }

    /// Stays under one stack for ever.
    public static void Park()
    {
        Console.WriteLine("stacks\t1");
        Oracle.FirstRounds = long.MaxValue;
        try { Fail(); }
        catch (InvalidOperationException)
        {
            new List<string> { $"{Oracle.InHandler()}" }.ForEach(_ => Library.Apply(() => new Cart().Price().Result));
        }
    }
}

public sealed class Cart
{
    public struct Item;

    public sealed class Box<T>
    {
        [MethodImpl(MethodImplOptions.NoInlining)]
        public int Open<U>() => Oracle.Probe() + 1;
    }

    public async Task<int> Price()
    {
        int before = Oracle.Probe();
        await Task.Yield();
        return before + Oracle.Probe();
    }
}
