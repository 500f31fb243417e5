"""Runs as a process of its own, since PDFium has no limits and is not safe across threads.

It reads a line of JSON and then, unless that names a path, the PDF. It writes each page's size as
JSON, or one page as a PNG. It fails with the cause alone on standard error.
"""

import json
import resource
import sys
from contextlib import suppress

import pypdfium2


def main() -> None:
    job = json.loads(sys.stdin.buffer.readline())
    source = job["path"] or sys.stdin.buffer.read()
    with suppress(ValueError, OSError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_DATA, (job["memory"], job["memory"]))
    try:
        document = pypdfium2.PdfDocument(source)
        if "page" not in job:
            pages = range(min(len(document), job["most_pages"] + 1))
            print(json.dumps([document.get_page_size(page) for page in pages]))
            return
        document.init_forms()  # so that filled fields are drawn
        page, size = document[job["page"]], tuple(job["size"])
        scale = max(pixels / points for pixels, points in zip(size, page.get_size(), strict=True))
        picture = page.render(scale * (1 - 1e-9), limit_image_cache=True).to_pil()
        picture.resize(size).save(sys.stdout.buffer, "PNG", compress_level=1)
    except pypdfium2.PdfiumError as error:
        locked = pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY
        if error.err_code in locked:
            sys.exit("is an encrypted PDF; save a copy without its password")
        sys.exit("is a damaged PDF")


if __name__ == "__main__":
    main()
