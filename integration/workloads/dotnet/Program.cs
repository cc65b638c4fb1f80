using System;
using System.Runtime.CompilerServices;
using System.Runtime.InteropServices;
using System.Threading;
using System.Threading.Tasks;

/// Runs the workload that its first argument names. One that is `held` waits for the test before and after.
static class Program
{
    static readonly object Stock = new();

    /// The console would read from a copy of the descriptor, which the test does not know.
    [DllImport("libc")]
    static extern nint read(int descriptor, byte[] bytes, nint count);

    [MethodImpl(MethodImplOptions.NoInlining)]
    static void MeetTest(string word)
    {
        Console.WriteLine(word);
        read(0, new byte[1], 1);
    }

    static void Nap() => Thread.Sleep(Timeout.Infinite);

    static void TakeStock()
    {
        lock (Stock) Console.WriteLine("never");
    }

    [MethodImpl(MethodImplOptions.NoInlining)]
    static unsafe void Leak()
    {
        for (int count = 0; count < 200; count++) *(byte*)NativeMemory.Alloc(1 << 20) = 1;
    }

    /// Leaves a thread in each kind of wait.
    static void Waits()
    {
        Monitor.Enter(Stock);
        Thread[] threads = [new(Nap), new(TakeStock), null];
        threads[2] = new(() => threads[0].Join());
        foreach (var thread in threads)
        {
            thread.IsBackground = true;
            thread.Start();
            SpinWait.SpinUntil(() => thread.ThreadState.HasFlag(ThreadState.WaitSleepJoin));
        }
        Task.Run(() => { }).Wait();
        MeetTest("ready");
        Leak();
        MeetTest("done");
    }

    static void Main(string[] arguments)
    {
        long Count() => long.Parse(arguments[1]);
        if (arguments[^1] == "held") MeetTest("ready");
        switch (arguments[0])
        {
            case "scenes": Shop.Scenes.Play((int)Count()); break;
            case "parked": Shop.Scenes.Park(); break;
            case "edges": Edges.Run(Count()); break;
            case "reuse": Reuse.Run(arguments[1] == "dynamic"); break;
            case "spin": Oracle.spin(Count()); break;
            case "waits": Waits(); break;
            default: throw new ArgumentException(arguments[0]);
        }
        if (arguments[^1] == "held") MeetTest("<done>");
    }
}
