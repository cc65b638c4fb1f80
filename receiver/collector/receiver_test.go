package stacktapreceiver

// These tests put a script in stacktap's place, to inject faults. The system tests use the real one.

import (
	"context"
	"errors"
	"math/rand"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/collector/component"
	"go.opentelemetry.io/collector/component/componentstatus"
	"go.opentelemetry.io/collector/component/componenttest"
	"go.opentelemetry.io/collector/confmap/confmaptest"
	"go.opentelemetry.io/collector/consumer/consumererror"
	"go.opentelemetry.io/collector/consumer/consumertest"
	"go.opentelemetry.io/collector/consumer/xconsumer"
	"go.opentelemetry.io/collector/pdata/pprofile/pprofileotlp"
	"go.opentelemetry.io/collector/receiver/receivertest"
	"go.opentelemetry.io/collector/receiver/xreceiver"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"go.uber.org/zap/zaptest/observer"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

type statusHost struct {
	component.Host
	events chan *componentstatus.Event
}

func (h statusHost) Report(event *componentstatus.Event) { h.events <- event }

func withScript(t *testing.T, script string, next xconsumer.Profiles) *profiler {
	folder := t.TempDir()
	t.Chdir(folder)
	t.Setenv("PATH", folder+":"+os.Getenv("PATH"))
	require.NoError(t, os.WriteFile(filepath.Join(folder, executableName), []byte("#!/bin/sh\n"+script), 0o755))
	factory := NewFactory().(xreceiver.Factory)
	created, err := factory.CreateProfiles(t.Context(), receivertest.NewNopSettings(factory.Type()), factory.CreateDefaultConfig(), next)
	require.NoError(t, err)
	return created.(*profiler)
}

func TestFactoryAgreesWithMetadata(t *testing.T) {
	factory := NewFactory().(xreceiver.Factory)
	metadata, err := confmaptest.LoadConf("metadata.yaml")
	require.NoError(t, err)
	require.Equal(t, metadata.Get("type"), factory.Type().String())
	require.Equal(t, []any{"profiles"}, metadata.Get("status::stability::"+strings.ToLower(factory.ProfilesStability().String())))
	require.NoError(t, componenttest.CheckConfigStruct(factory.CreateDefaultConfig()))
}

func TestAFailedStartGivesTheReasonAndLeavesNothing(t *testing.T) {
	p := withScript(t, `echo '{"level":"error","msg":"missing CAP_BPF"}' >&2; exit 1`, consumertest.NewNop())
	require.NoError(t, p.Shutdown(t.Context()))
	require.EqualError(t, p.Start(t.Context(), componenttest.NewNopHost()), "stacktap ended with exit status 1: missing CAP_BPF")
	require.NoDirExists(t, filepath.Dir(p.server.socket))
	require.NoError(t, p.Shutdown(t.Context()))
}

func TestFailedRestartsAreReportedUntilOneWorks(t *testing.T) {
	p := withScript(t, `echo >>runs; case $(wc -l <runs) in
		1) echo ready; until [ -e crash ]; do sleep 0.01; done; kill -9 $$;;
		2) echo out of memory >&2; exit 1;;
		*) echo ready; cat >block;;
	esac`, consumertest.NewNop())
	host := statusHost{componenttest.NewNopHost(), make(chan *componentstatus.Event, 8)}
	require.NoError(t, p.Start(t.Context(), host))
	folder, err := os.Stat(filepath.Dir(p.server.socket))
	require.NoError(t, err)
	require.EqualValues(t, 0o700, folder.Mode().Perm())

	require.NoError(t, os.WriteFile("crash", nil, 0o600))
	for _, cause := range []string{"signal: killed", "out of memory"} {
		event := <-host.events
		require.Equal(t, componentstatus.StatusRecoverableError, event.Status())
		require.ErrorContains(t, event.Err(), cause)
	}
	require.Equal(t, componentstatus.StatusOK, (<-host.events).Status())
	require.NoError(t, p.Shutdown(t.Context()))
	require.FileExists(t, "block")
	require.NoDirExists(t, filepath.Dir(p.server.socket))
}

func TestAStuckLogHoldsUpNoRestartAndItsLossIsTold(t *testing.T) {
	p := withScript(t, `echo >>runs; echo ready; if [ $(wc -l <runs) = 1 ]; then seq 20000 >&2; exit 1; fi; cat >block; echo last >&2`,
		consumertest.NewNop())
	core, logs := observer.New(zap.InfoLevel)
	stuck := make(chan struct{})
	p.logger = zap.New(p.logs.wrap(zapcore.RegisterHooks(core, func(zapcore.Entry) error { <-stuck; return nil })))
	host := statusHost{componenttest.NewNopHost(), make(chan *componentstatus.Event, 8)}
	require.NoError(t, p.Start(t.Context(), host))
	require.Equal(t, componentstatus.StatusRecoverableError, (<-host.events).Status())
	require.Equal(t, componentstatus.StatusOK, (<-host.events).Status())

	close(stuck)
	require.NoError(t, p.Shutdown(t.Context()))
	var dropped uint64
	notices := logs.FilterMessageSnippet("were dropped")
	for _, notice := range notices.All() {
		dropped += notice.ContextMap()["count"].(uint64)
	}
	require.Positive(t, dropped)
	// With the line on the restart, and the last.
	require.EqualValues(t, 20002, uint64(logs.Len()-notices.Len())+dropped)
	require.Equal(t, "last", logs.All()[logs.Len()-1].Message)
}

func TestPausesGrowToALimit(t *testing.T) {
	var pause time.Duration
	for _, seconds := range []time.Duration{1, 2, 4, 8, 16, 32, 60, 60} {
		pause = longerPause(pause)
		require.Equal(t, seconds*time.Second, pause)
	}
}

func TestAChildThatDoesNotFlushIsKilled(t *testing.T) {
	p := withScript(t, "echo ready; exec sleep 600", consumertest.NewNop())
	require.NoError(t, p.Start(t.Context(), componenttest.NewNopHost()))
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	require.ErrorContains(t, p.Shutdown(ctx), "killed before it had flushed")
}

func TestOnlyAPassingRefusalIsToBeTriedAgain(t *testing.T) {
	full := errors.New("full")
	for refusal, code := range map[error]codes.Code{nil: codes.OK, full: codes.Unavailable, consumererror.NewPermanent(full): codes.Internal} {
		p := withScript(t, "", consumertest.NewErr(refusal))
		_, err := p.server.Export(t.Context(), pprofileotlp.NewExportRequest())
		require.Equal(t, code, status.Code(err))
	}
}

func TestLogLinesArriveWholeHoweverTheyAreCut(t *testing.T) {
	stream := `{"level":"warn","msg":"slow","suppressed":3}` + "\n\n" + strings.Repeat("x", 2*maxLineBytes) + "\n" +
		`{"level":"fatal","msg":"über"}` + "\npanicked"
	random := rand.New(rand.NewSource(1))
	for range 20 {
		core, logs := observer.New(zap.DebugLevel)
		forwarder := logForwarder{logger: zap.New(core)}
		for rest := stream; rest != ""; {
			cut := min(len(rest), random.Intn(60))
			_, _ = forwarder.Write([]byte(rest[:cut]))
			rest = rest[cut:]
		}
		forwarder.flush()
		var lines []string
		for _, entry := range logs.All() {
			lines = append(lines, entry.Level.String()+" "+entry.Message)
		}
		require.Equal(t, []string{"warn slow", "error " + strings.Repeat("x", maxLineBytes), "error über", "error panicked"}, lines)
		require.EqualValues(t, 3, logs.All()[0].ContextMap()["suppressed"])
	}
}
