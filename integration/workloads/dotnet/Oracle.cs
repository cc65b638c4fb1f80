using System;
using System.Collections.Generic;
using System.Diagnostics;
using System.Linq;
using System.Reflection;
using System.Runtime.CompilerServices;

/// Burns CPU under a stack that it prints first, as .NET itself sees it.
public static class Oracle
{
    const BindingFlags All = BindingFlags.Public | BindingFlags.NonPublic | BindingFlags.Static | BindingFlags.Instance;
    static readonly HashSet<string> Printed = [];
    static long sink;

    /// How long it spins under a stack that is new. What is inlined changes with the tiers, so it may not come again.
    public static long FirstRounds = 15_000_000;

    [MethodImpl(MethodImplOptions.NoInlining)]
    public static int Probe() => spin(Report() ? FirstRounds : 200_000) + 1;

    /// The tests know it by this name in every language.
    [MethodImpl(MethodImplOptions.NoInlining)]
    public static int spin(long rounds)
    {
        long value = sink;
        for (long round = 0; round < rounds; round++)
        {
            value = value * 6364136223846793005L + (value >>> 33) + 1;
        }
        sink = value;
        return 0;
    }

    [MethodImpl(MethodImplOptions.NoInlining)]
    static bool Report()
    {
        var frames = new StackTrace(1, true).GetFrames().AsEnumerable().Reverse();
        var managed = frames.Where(frame => !frame.GetMethod().Attributes.HasFlag(MethodAttributes.PinvokeImpl));
        int LineOf(StackFrame frame) => frame.GetMethod().Name == handler.Method ? handler.Line : frame.GetFileLineNumber();
        var line = string.Join('\t', managed.Select(frame => $"{NameOf(frame.GetMethod())}\t{frame.GetFileName()}\t{LineOf(frame)}"));
        lock (Printed)
        {
            if (!Printed.Add(line)) return false;
        }
        Console.WriteLine($"stack\t{line}");
        return true;
    }

    static (string Method, int Line) handler;

    /// For a method that is in a `catch` or a `finally`, .NET gives a line of the `try`. The compiler knows the true one.
    public static int InHandler([CallerMemberName] string method = "", [CallerLineNumber] int line = 0)
    {
        handler = (method, line);
        return 0;
    }

    static string NameOf(MethodBase method)
    {
        var type = method.DeclaringType;
        bool IsItsSource(MethodInfo other) => other.GetCustomAttribute<StateMachineAttribute>()?.StateMachineType.Name == type.Name;
        method = (method.Name == "MoveNext" ? type.DeclaringType?.GetMethods(All).SingleOrDefault(IsItsSource) : null) ?? method;
        return method.DeclaringType == null ? method.Name : $"{NameOf(method.DeclaringType)}.{method.Name}";
    }

    static string NameOf(Type type) =>
        (type.IsNested ? NameOf(type.DeclaringType) : type.Namespace) is { } outer ? $"{outer}.{type.Name}" : type.Name;
}
