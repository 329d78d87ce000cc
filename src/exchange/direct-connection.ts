import type { OutputBuffer } from './output-buffer.ts';
import type { Connection, ExchangeStats } from './protocol.ts';

/** Local bypass: connects a client to an output buffer on the same worker, with no socket, checksum or copy. */
export function createDirectConnection(outputBuffer: OutputBuffer, consumer: number, stats: ExchangeStats): Connection {
  return {
    isRemote: false,
    description: 'a task on the same worker',
    async requestFrames(request, onFrame) {
      const { entries, backlog } = await outputBuffer.handleRequest(consumer, request);
      for (const { frame, isShared, rawBytes } of entries) {
        stats.bypassedBytes += rawBytes;
        // Copy a shared frame: the receiver transfers its buffer, which would detach it for the other consumers.
        onFrame(isShared ? new Uint8Array(frame) : frame);
      }
      return backlog;
    },
    release: async () => outputBuffer.release(consumer),
  };
}
