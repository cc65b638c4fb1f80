import java.net.InetAddress;
import java.net.ServerSocket;
import java.net.Socket;
import java.util.concurrent.Callable;
import java.util.concurrent.CyclicBarrier;
import java.util.concurrent.Executors;

/** A thread for each kind of wait. It prints Java's own stack traces of the two that are in a deadlock. */
public class Threads {
    static final Object FIRST = new Object(), SECOND = new Object();
    static final CyclicBarrier BOTH = new CyclicBarrier(2);

    static int take(Object lock) {
        synchronized (lock) { return lock.hashCode(); }
    }

    static int lock_forwards() throws Exception {
        synchronized (FIRST) { return BOTH.await() + take(SECOND); }
    }

    static int lock_backwards() throws Exception {
        synchronized (SECOND) { return BOTH.await() + take(FIRST); }
    }

    static int network_read() throws Exception {
        ServerSocket server = new ServerSocket(0, 1, InetAddress.getLoopbackAddress());
        return new Socket(server.getInetAddress(), server.getLocalPort()).getInputStream().read() + server.getLocalPort();
    }

    static int timer_sleep() throws Exception {
        Thread.sleep(600_000);
        return 0;
    }

    static Thread start(Callable<Integer> waiter) {
        Thread thread = new Thread(new java.util.concurrent.FutureTask<>(waiter));
        thread.start();
        return thread;
    }

    public static void main(String[] arguments) throws Exception {
        Executors.newFixedThreadPool(1).submit(() -> {}).get();
        Thread[] stuck = {start(Threads::lock_forwards), start(Threads::lock_backwards)};
        start(Threads::network_read);
        start(Threads::timer_sleep);
        for (Thread thread : stuck) {
            while (thread.getState() != Thread.State.BLOCKED) Thread.sleep(100);
        }
        Thread.sleep(200);
        for (Thread thread : stuck) {
            System.out.println("thread");
            for (StackTraceElement frame : thread.getStackTrace()) {
                System.out.println(frame.getClassName() + "." + frame.getMethodName() + ":" + frame.getLineNumber());
            }
        }
        System.out.println("ready");
        stuck[0].join();
    }
}
