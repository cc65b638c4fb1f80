package stacktapreceiver

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"syscall"
	"time"

	"go.uber.org/zap"
)

const (
	executableName = "stacktap"
	// The kernel's verifier takes seconds on a starved host.
	startTimeout = 2 * time.Minute
	// stacktap gives its own flush 20 s.
	stopTimeout = 25 * time.Second
)

// findExecutable prefers the stacktap that was shipped with this Collector.
func findExecutable() (string, error) {
	if collector, err := os.Executable(); err == nil {
		if path, err := exec.LookPath(filepath.Join(filepath.Dir(collector), executableName)); err == nil {
			return path, nil
		}
	}
	path, err := exec.LookPath(executableName)
	if err != nil {
		return "", fmt.Errorf("put the stacktap binary beside the Collector's, or on PATH: %w", err)
	}
	return path, nil
}

// child is one run of stacktap.
type child struct {
	command *exec.Cmd
	// stacktap flushes and ends when this closes.
	lifeline io.WriteCloser
	ended    chan struct{}
	// Why it ended. It may be read once `ended` is closed.
	cause error
}

// startChild returns once stacktap is sampling.
func startChild(ctx context.Context, block []byte, socket string, logger *zap.Logger) (*child, error) {
	path, err := findExecutable()
	if err != nil {
		return nil, err
	}
	logs := &logForwarder{logger: logger}
	command := exec.Command(path, "receiver", "--socket", socket, "--log-format=json", "--log-level", levelFlag(logger))
	command.Stderr = logs
	command.WaitDelay = time.Second
	// In a group of its own, Ctrl-C reaches it only by way of the Collector's orderly shutdown.
	command.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	c := &child{command: command, ended: make(chan struct{})}
	if c.lifeline, err = command.StdinPipe(); err != nil {
		return nil, err
	}
	stdout, err := command.StdoutPipe()
	if err != nil {
		return nil, errors.Join(err, c.lifeline.Close())
	}

	started := make(chan error)
	go c.run(logs, started)
	if err := <-started; err != nil {
		return nil, fmt.Errorf("cannot start %s: %w", path, err)
	}
	ready := make(chan struct{})
	go func() {
		// If this fails, the child has ended, and its log says why.
		_, _ = c.lifeline.Write(block)
		if line, _ := bufio.NewReader(stdout).ReadString('\n'); line == "ready\n" {
			close(ready)
		}
	}()

	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	select {
	case <-ready:
		return c, nil
	case <-c.ended:
		return nil, c.cause
	case <-ctx.Done():
		c.kill()
		return nil, fmt.Errorf("stacktap did not begin to sample: %w", ctx.Err())
	}
}

func (c *child) run(logs *logForwarder, started chan<- error) {
	// The kernel sends Pdeathsig when the thread that started the child ends, not the process.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	err := c.command.Start()
	if started <- err; err != nil {
		return
	}
	_ = c.command.Wait()
	logs.flush()
	c.cause = fmt.Errorf("stacktap ended with %s", c.command.ProcessState)
	// After a signal, the last error in the log is not the cause.
	if c.command.ProcessState.ExitCode() > 0 && logs.lastError != "" {
		c.cause = fmt.Errorf("%w: %s", c.cause, logs.lastError)
	}
	close(c.ended)
}

// stop lets stacktap send its last interval, and kills it if that takes too long.
func (c *child) stop(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, stopTimeout)
	defer cancel()
	_ = c.lifeline.Close()
	select {
	case <-c.ended:
		if c.command.ProcessState.Success() {
			return nil
		}
		return c.cause
	case <-ctx.Done():
		c.kill()
		return fmt.Errorf("stacktap was killed before it had flushed: %w", ctx.Err())
	}
}

func (c *child) kill() {
	_ = c.command.Process.Kill()
	<-c.ended
}
