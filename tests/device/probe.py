"""A kernel for the device's own tests."""

from .ptx import parse_kernel
from .translate import translate


def source_of(body):
    """`body` finds the thread's number in %r1, and its word at %rd2 and, shared, at %r3."""
    return translate(
        parse_kernel(
            f""".entry probe(.param .u64 probe_param_0) {{
                .shared .align 4 .b8 tile[256];
                ld.param.u64 %rd1, [probe_param_0];
                mov.u32 %r1, %tid.x;
                mad.wide.u32 %rd2, %r1, 4, %rd1;
                mov.u32 %r2, tile;
                mad.lo.u32 %r3, %r1, 4, %r2;
                {body}
                ret;
            }}""",
            "probe",
        )
    )
