using System;
using System.Runtime.CompilerServices;

/// Methods that are little more than their prologues and epilogues. Each has only one caller.
public static class Edges
{
    const MethodImplOptions Apart = MethodImplOptions.NoInlining;

    interface IShape { long Area(long side); }

    sealed class Square : IShape { [MethodImpl(Apart)] public long Area(long side) => side * side; }

    sealed class Line : IShape { [MethodImpl(Apart)] public long Area(long side) => side; }

    sealed class Holder { public object Held; }

    static readonly IShape[] Shapes = [new Square(), new Line()];
    static readonly Holder Kept = new();

    [MethodImpl(Apart)]
    static long Leaf(long value) => value + 1;

    [MethodImpl(Apart)]
    static long Frameless(long value) => Leaf(value) + 1;

    [MethodImpl(Apart)]
    static long Dispatch(long value) => Shapes[value & 1].Area(value) + 1;

    [MethodImpl(Apart)]
    static void Store(Holder holder, object held) => holder.Held = held;

    [MethodImpl(Apart)]
    static long Saving(long one, long two, long three)
    {
        Store(Kept, Shapes);
        return Frameless(one) + Dispatch(two) + one * two + three;
    }

    [MethodImpl(Apart)]
    static long Growing(long value)
    {
        Span<long> room = stackalloc long[(int)(value & 3) + 1];
        try { room[0] = Saving(value, value >> 1, value >> 2); }
        finally { room[0]++; }
        return room[0];
    }

    [MethodImpl(Apart)]
    public static long Run(long rounds)
    {
        long sum = 0;
        for (long round = 0; round < rounds; round++) sum += Growing(round);
        return sum;
    }
}
