/**
 * Shares one read buffer among a thread's exchange sockets. By default Node allocates 64KB per read, and
 * garbage-collecting those buffers costs more than checksumming and copying the frames combined.
 */
import type { OnReadOpts, Socket } from 'node:net';
import { KB } from '../base/settings/units.ts';

const BUFFER_BYTES = 256 * KB;
/** Shorter reads are copied: only they can end inside the headers, whose slices the HTTP parser retains. */
const MAX_HEADER_BYTES = 16 * KB;

let sharedBuffer: Buffer | undefined;

/**
 * The socket's reader must not use a chunk after its `readable` listener returns. undici's HTTP/1.1 client complies: it
 * parses synchronously until `read` returns null, and retains only header slices. Requests must not be pipelined.
 */
export function createSharedReadOptions(getSocket: () => Socket): OnReadOpts {
  sharedBuffer ??= Buffer.allocUnsafeSlow(BUFFER_BYTES);
  const buffer = sharedBuffer;
  return {
    buffer,
    callback(length) {
      const socket = getSocket();
      const chunk = buffer.subarray(0, length);
      socket.push(length < MAX_HEADER_BYTES ? Buffer.from(chunk) : chunk);
      socket.emit('readable');
      // Copy any unread bytes, because the next read overwrites the shared buffer.
      if (socket.readableLength > 0) {
        const unread: Buffer[] = [];
        for (let part = socket.read(); part; part = socket.read()) unread.push(part);
        socket.unshift(Buffer.concat(unread));
      }
      return true;
    },
  };
}
