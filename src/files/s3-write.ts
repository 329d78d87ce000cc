/** Writes an S3 object: with one PUT if it is small, or as a multipart upload if it is large or `prepare` is called. */
import { MillraceError } from '../base/errors/errors.ts';
import { MB } from '../base/settings/units.ts';
import type { FileWriter, PendingFile } from './file-system.ts';
import { callS3, computeMd5, getHttpStatus, NOT_IMPLEMENTED, parseS3Url } from './s3-client.ts';

/** S3 allows 10,000 parts, all but the last at least 5MB. Doubling every 1,000 parts reaches the 5TB object limit. */
const getPartBytes = (index: number) => 8 * MB * 2 ** Math.min(9, Math.floor(index / 1000));
const PARTS_IN_FLIGHT = 2;

export async function startUpload(path: string): Promise<PendingFile> {
  const uploadToken = process.getBuiltinModule('node:crypto').randomUUID();
  const request = { ...parseS3Url(path), Metadata: { millrace: uploadToken } };
  const { UploadId } = await callS3(`write ${path}`, (s3) => s3.createMultipartUpload(request));
  return { path, handle: UploadId as string, mark: uploadToken };
}

export async function completeUpload({
  path,
  handle,
  mark: uploadToken,
  tags = [],
  mustBeNew,
}: PendingFile): Promise<void> {
  const Parts = tags.map((ETag, index) => ({ ETag, PartNumber: index + 1 }));
  const request = { ...parseS3Url(path), UploadId: handle, MultipartUpload: { Parts } };
  await callS3(`write ${path}`, async (s3) => {
    try {
      await s3.completeMultipartUpload({ ...request, IfNoneMatch: mustBeNew ? '*' : undefined }).catch((error) => {
        if (!mustBeNew || getHttpStatus(error) !== NOT_IMPLEMENTED) throw error;
        return s3.completeMultipartUpload(request);
      });
    } catch (error) {
      const isConflict = ['PreconditionFailed', 'ConditionalRequestConflict'].includes((error as Error).name);
      if (!isConflict && (error as Error).name !== 'NoSuchUpload') throw error;
      // A previous attempt may have completed the upload. If so, the object's metadata contains `uploadToken`.
      const existingObject = await s3.headObject(parseS3Url(path)).catch((headError) => {
        throw getHttpStatus(headError) === 404 ? error : headError;
      });
      if (existingObject.Metadata?.millrace === uploadToken) return;
      if (!isConflict) throw error;
      throw new MillraceError('OUTPUT_EXISTS', `Another writer created ${path} during this run.`, {
        hint: 'Write to another path, or pass { overwrite: true } to replace it.',
      });
    }
  });
}

export async function abortUpload({ path, handle }: PendingFile): Promise<void> {
  await callS3(`remove ${path}`, (s3) =>
    s3.abortMultipartUpload({ ...parseS3Url(path), UploadId: handle }).catch((error) => {
      if (error.name !== 'NoSuchUpload') throw error;
    }),
  );
}

export class S3Writer implements FileWriter {
  private bufferedChunks: Buffer[] = [];
  private bufferedBytes = 0;
  private upload: Promise<PendingFile> | undefined;
  private readonly tags: Promise<string>[] = [];

  constructor(private readonly path: string) {}

  async write(bytes: Uint8Array): Promise<void> {
    for (let offset = 0; offset < bytes.length;) {
      // Fill each part to exactly `getPartBytes`, because some services require equal part sizes.
      const capacityBytes = getPartBytes(this.tags.length) - this.bufferedBytes;
      const chunk = Buffer.from(bytes.subarray(offset, offset + capacityBytes));
      this.bufferedChunks.push(chunk);
      this.bufferedBytes += chunk.length;
      offset += chunk.length;
      if (chunk.length < capacityBytes) return;
      this.uploadPart();
      await this.tags.at(-PARTS_IN_FLIGHT);
    }
  }

  async finish(): Promise<void> {
    if (this.upload) return completeUpload(await this.prepare());
    const Body = this.takeBytes();
    await callS3(`write ${this.path}`, (s3) =>
      s3.putObject({ ...parseS3Url(this.path), Body, ContentMD5: computeMd5(Body) }),
    );
  }

  async prepare(): Promise<PendingFile> {
    if (this.bufferedBytes > 0 || !this.upload) this.uploadPart();
    return { tags: await Promise.all(this.tags), ...((await this.upload) as PendingFile) };
  }

  async abort(): Promise<void> {
    this.takeBytes();
    await Promise.allSettled(this.tags);
    if (this.upload) await abortUpload(await this.upload);
  }

  private takeBytes(): Buffer {
    this.bufferedBytes = 0;
    return Buffer.concat(this.bufferedChunks.splice(0));
  }

  private uploadPart(): void {
    const { path } = this;
    const Body = this.takeBytes();
    const part = { ...parseS3Url(path), PartNumber: this.tags.length + 1, Body, ContentMD5: computeMd5(Body) };
    this.upload ??= startUpload(path);
    const tag = this.upload
      .then(({ handle: UploadId }) => callS3(`write ${path}`, (s3) => s3.uploadPart({ ...part, UploadId })))
      .then(({ ETag }) => ETag as string);
    // Avoid an unhandled rejection until `write` or `prepare` awaits `tag`.
    tag.catch(() => {});
    this.tags.push(tag);
  }
}
