package stacktapreceiver

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"

	"go.opentelemetry.io/collector/consumer/consumererror"
	"go.opentelemetry.io/collector/consumer/xconsumer"
	"go.opentelemetry.io/collector/pdata/pprofile/pprofileotlp"
	"go.opentelemetry.io/collector/receiver/receiverhelper/xreceiverhelper"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// server takes OTLP on a Unix socket. It decodes through pprofileotlp, because in Collectors
// v0.148 to v0.159 pprofile's own unmarshalers blank the keys of resource attributes.
type server struct {
	pprofileotlp.UnimplementedGRPCServer
	next   xconsumer.Profiles
	report *xreceiverhelper.ObsReport
	grpc   *grpc.Server
	socket string
}

// listen puts the socket in a new folder that only this user can enter.
func (s *server) listen(onFailure func(error)) error {
	folder, err := os.MkdirTemp("", "stacktap-")
	if err != nil {
		return fmt.Errorf("cannot make a folder for the socket; set TMPDIR to one that is writable: %w", err)
	}
	// stacktap takes only an absolute path.
	s.socket, _ = filepath.Abs(filepath.Join(folder, "otlp"))
	listener, err := net.Listen("unix", s.socket)
	if err != nil {
		return errors.Join(fmt.Errorf("cannot listen; TMPDIR may be too long for a socket: %w", err), os.Remove(folder))
	}
	// The pipeline must not be called once Shutdown has returned.
	s.grpc = grpc.NewServer(grpc.WaitForHandlers(true))
	pprofileotlp.RegisterGRPCServer(s.grpc, s)
	go func(running *grpc.Server) {
		if err := running.Serve(listener); err != nil && !errors.Is(err, grpc.ErrServerStopped) {
			onFailure(err)
		}
	}(s.grpc)
	return nil
}

func (s *server) close() error {
	if s.grpc == nil {
		return nil
	}
	s.grpc.Stop()
	s.grpc = nil
	return os.RemoveAll(filepath.Dir(s.socket))
}

// Export answers only when the pipeline has. Until then, and after a refusal that may pass,
// stacktap keeps the request in its own bounded queue.
func (s *server) Export(ctx context.Context, request pprofileotlp.ExportRequest) (pprofileotlp.ExportResponse, error) {
	profiles := request.Profiles()
	counts := xreceiverhelper.ProfileSampleCountsByType(profiles)
	ctx = s.report.StartProfilesOp(ctx)
	err := s.next.ConsumeProfiles(ctx, profiles)
	s.report.EndProfilesOpBySampleType(ctx, "protobuf", counts, err)
	if consumererror.IsPermanent(err) {
		err = status.Error(codes.Internal, err.Error())
	} else if err != nil {
		err = status.Error(codes.Unavailable, err.Error())
	}
	return pprofileotlp.NewExportResponse(), err
}
